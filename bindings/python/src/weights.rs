//! The native half of `towline.weights`.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::FutureExt;
use pyo3::prelude::*;
use towline::weights::{self, FetchOptions, FetchReport, PublishOptions, TensorInfo};

use crate::engine::Engine;
use crate::errors::OrRaise;
use crate::fork::OfProcess;
use crate::operation::Operation;
use crate::tensors::Tensors;

/// What to fetch, as `_fetch.py` gives it.
#[derive(FromPyObject)]
struct Wanted {
    sources: Vec<String>,
    name: String,
    version: Option<u64>,
    newer_than: Option<u64>,
    wait: bool,
    timeout: Option<f64>,
    described: Option<Py<Description>>,
}

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct Description(weights::Description);

impl Wanted {
    fn options(&self) -> FetchOptions {
        let &Self { version, newer_than, wait: waits, timeout, .. } = self;
        let options = version.into_iter().fold(FetchOptions::new(), FetchOptions::version);
        let options = newer_than.into_iter().fold(options, FetchOptions::newer_than);
        let timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let options = timeout.into_iter().fold(options, FetchOptions::timeout);
        let options =
            self.described.iter().fold(options, |options, it| options.described(&it.get().0));
        if waits { options.wait() } else { options }
    }
}

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct Weights(OfProcess<weights::Weights>);

#[pymethods]
impl Weights {
    #[new]
    fn new(engine: &Engine) -> PyResult<Self> {
        Ok(Self(OfProcess::new(weights::Weights::new(engine.0.get()?).or_raise()?)))
    }

    fn publish(
        &self,
        name: String,
        tensors: &Tensors,
        version: Option<u64>,
        checksum: bool,
        deltas: bool,
        metadata: BTreeMap<String, String>,
    ) -> PyResult<Operation> {
        let (weights, tensors) = (self.0.get()?.clone(), tensors.0.get()?.clone());
        let options = version.into_iter().fold(PublishOptions::new(), PublishOptions::version);
        let options = metadata
            .into_iter()
            .fold(options, |options, (key, value)| options.metadata(key, value));
        let options = if checksum { options } else { options.without_checksums() };
        let options = if deltas { options.deltas() } else { options };
        Ok(Operation::new(async move {
            Ok(Publication(OfProcess::new(weights.publish(&name, tensors, options).await?)))
        }))
    }

    fn fetch(
        &self,
        wanted: Wanted,
        into: &Tensors,
        share: bool,
        strict: bool,
    ) -> PyResult<Operation> {
        let (weights, into) = (self.0.get()?.clone(), into.0.get()?.clone());
        let options = if share { wanted.options().share() } else { wanted.options() };
        let options = if strict { options } else { options.subset() };
        Ok(Operation::new(async move {
            Ok(Fetched(OfProcess::new(
                weights.fetch(wanted.sources, &wanted.name, into, options).await?,
            )))
        }))
    }

    fn describe(&self, wanted: Wanted) -> PyResult<Operation> {
        let (weights, options) = (self.0.get()?.clone(), wanted.options());
        Ok(Operation::new(async move {
            let description = weights.describe(wanted.sources, &wanted.name, options).await?;
            let row =
                |it: &TensorInfo| (it.name.clone(), it.dtype.name(), it.shape.clone(), it.tied_to);
            let rows: Vec<_> = description.tensors.iter().map(row).collect();
            Ok((description.version, rows, description.metadata.clone(), Description(description)))
        }))
    }

    fn stop_sharing(&self, tensors: &Tensors) -> PyResult<Operation> {
        let tensors = tensors.0.get()?.iter().map(|(_, tensor)| tensor);
        Ok(Operation::fence(self.0.get()?.stop_sharing(tensors).map(Ok)))
    }
}

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct Publication(OfProcess<weights::Publication>);

#[pymethods]
impl Publication {
    #[getter]
    fn version(&self) -> PyResult<u64> {
        Ok(self.0.get()?.version())
    }

    fn withdraw(&self) -> PyResult<Operation> {
        Ok(Operation::fence(self.0.get()?.withdraw().map(Ok)))
    }
}

#[pyclass(frozen, module = "towline._native")]
pub(crate) struct Fetched(OfProcess<weights::Fetched>);

#[pymethods]
impl Fetched {
    fn report(&self) -> PyResult<(u64, u64, u64, u64)> {
        let FetchReport { version, len, from_publishers, from_sharers, .. } =
            self.0.get()?.report();
        Ok((version, len, from_publishers, from_sharers))
    }

    fn is_sharing(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_sharing())
    }

    fn stop_sharing(&self) -> PyResult<Operation> {
        Ok(Operation::fence(self.0.get()?.stop_sharing().map(Ok)))
    }
}

//! Offsets, addresses and lengths, from an int, a list or an array.

use pyo3::buffer::{Element, ElementType, PyUntypedBuffer};
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList};

use crate::collector::uncollected;
use crate::errors::invalid;

pub(crate) enum Numbers {
    /// The same for every block.
    One(u64),
    Many(Vec<u64>),
}

impl Numbers {
    pub(crate) fn count(&self) -> Option<usize> {
        if let Self::Many(list) = self { Some(list.len()) } else { None }
    }

    #[inline]
    pub(crate) fn at(&self, index: usize) -> u64 {
        match self {
            Self::One(number) => *number,
            Self::Many(list) => list[index],
        }
    }

    pub(crate) fn into_vec(self) -> Vec<u64> {
        match self {
            Self::One(number) => vec![number],
            Self::Many(list) => list,
        }
    }
}

const WHAT: &str = "an offset, address, length or index";

fn out_of_range(number: impl std::fmt::Display) -> PyErr {
    invalid(format!("{WHAT} must be from 0 to 2**64 - 1, not {number}"))
}

fn mask() -> PyErr {
    PyTypeError::new_err("expected a list of integers, not a mask")
}

#[inline]
fn number(object: &Bound<'_, PyAny>) -> PyResult<u64> {
    // CPython converts to a signed integer several times faster.
    match object.extract::<i64>() {
        Ok(number @ 0..) => Ok(number as u64),
        _ => object.extract().map_err(|error: PyErr| {
            if error.is_instance_of::<PyOverflowError>(object.py()) {
                out_of_range(object)
            } else if object.is_instance_of::<PyFloat>() {
                PyTypeError::new_err(format!("{WHAT} must be an integer, not the float {object}"))
            } else {
                error
            }
        }),
    }
}

/// The fast path for a list. `None` unless every item is an int below 2**64 - 1. It takes no reference to
/// the items, since writing each one's reference count took longer than all the rest.
#[allow(unsafe_code)]
fn plain_items(list: &Bound<'_, PyList>) -> Option<Vec<u64>> {
    let (mut numbers, mut last) = (Vec::with_capacity(list.len()), (std::ptr::null_mut(), 0));
    for index in 0..list.len() {
        // SAFETY: we hold the GIL, and neither call runs Python code before the loop ends, so the list
        // keeps its length and its items. The second fails on whatever is not an int.
        unsafe {
            let item = ffi::PyList_GetItem(list.as_ptr(), index as ffi::Py_ssize_t);
            // A list of lengths mostly repeats one object, which is converted only once.
            if item != last.0 {
                last = (item, ffi::PyLong_AsSize_t(item));
            }
            if last.1 == usize::MAX {
                ffi::PyErr_Clear();
                return None;
            }
        }
        numbers.push(last.1 as u64);
    }
    Some(numbers)
}

fn items(list: &Bound<'_, PyList>) -> PyResult<Vec<u64>> {
    if list.iter().next().is_some_and(|first| first.is_instance_of::<PyBool>()) {
        return Err(mask());
    }
    plain_items(list).map_or_else(
        || {
            uncollected(list.py(), || list.to_tuple())
                .iter_borrowed()
                .map(|item| number(&item))
                .collect()
        },
        Ok,
    )
}

fn array_of<T>(py: Python<'_>, buffer: &PyUntypedBuffer) -> Option<PyResult<Vec<u64>>>
where
    T: Element + TryInto<u64> + std::fmt::Display,
{
    let items = buffer.as_typed::<T>().ok()?.to_vec(py).ok()?;
    // Check and convert in two loops without an early exit, so that both are vectorised.
    if !items.iter().fold(true, |all, &item| all & item.try_into().is_ok()) {
        return items.into_iter().find(|&item| item.try_into().is_err()).map(out_of_range).map(Err);
    }
    Some(Ok(items.into_iter().map(|item| item.try_into().unwrap_or_default()).collect()))
}

fn array(object: &Bound<'_, PyAny>) -> Option<PyResult<Vec<u64>>> {
    let (py, buffer) = (object.py(), PyUntypedBuffer::get(object).ok()?);
    if buffer.dimensions() > 1 {
        return Some(Err(PyTypeError::new_err(
            "expected an array of one dimension; use reshape(-1)",
        )));
    }
    // A format that names a byte order is left to `tolist`, which respects it.
    if buffer.dimensions() == 0 || buffer.format().count_bytes() != 1 {
        return None;
    }
    match ElementType::from_format(buffer.format()) {
        ElementType::SignedInteger { bytes: 8 } => array_of::<i64>(py, &buffer),
        ElementType::SignedInteger { bytes: 4 } => array_of::<i32>(py, &buffer),
        ElementType::UnsignedInteger { bytes: 8 } => array_of::<u64>(py, &buffer),
        ElementType::UnsignedInteger { bytes: 4 } => array_of::<u32>(py, &buffer),
        _ => None,
    }
}

fn plain(object: &Bound<'_, PyAny>) -> Option<PyResult<Numbers>> {
    if object.is_instance_of::<PyInt>() || object.is_instance_of::<PyFloat>() {
        Some(number(object).map(Numbers::One))
    } else if let Ok(list) = object.cast::<PyList>() {
        Some(items(list).map(Numbers::Many))
    } else {
        Some(array(object)?.map(Numbers::Many))
    }
}

impl FromPyObject<'_, '_> for Numbers {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Some(numbers) = plain(&object) {
            return numbers;
        }
        // `_buffers.numbers` has already turned everything but NumPy's arrays into lists, since that runs
        // Python code. Call `tolist` only once: on a long double, or on an array that holds itself, it
        // would give the same kind of object for ever.
        let listed = uncollected(object.py(), || object.call_method0("tolist"))?;
        if listed.is_instance_of::<PyBool>() {
            return Err(mask());
        }
        plain(&listed).unwrap_or_else(|| number(&listed).map(Self::One))
    }
}

//! `Node`, the state that a binding keeps for each engine. Any thread may use it.

use towline::{Config, Engine, Result};

use crate::{Registry, TransferIds};

/// An engine, with its registered memory and its numbered transfers.
pub struct Node {
    pub engine: Engine,
    pub registry: Registry,
    pub ids: TransferIds,
}

impl Node {
    pub fn new(config: Config) -> Result<Self> {
        let engine = Engine::new(config)?;
        Ok(Self { registry: Registry::new(engine.clone()), ids: TransferIds::new()?, engine })
    }

    /// Runs a task in the background. It must not block, and must end once the engine is closed.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.ids.driver.spawn(task);
    }

    /// Fails every transfer, and blocks until all registered memory may be freed. After an error
    /// it must not be freed.
    pub fn close(&self) -> Result<()> {
        self.engine.close();
        let cleared = self.registry.clear();
        self.ids.driver.finish();
        cleared
    }
}

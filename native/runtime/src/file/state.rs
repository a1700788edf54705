//! Tensors that go from one run's outputs to the next one's inputs, such as a language model's cache.
//!
//! A run is given the only hold on each tensor that it replaces, so its kernels update that in place. The price is
//! that a run which fails, or is abandoned, takes the state with it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Loaded, LoadedEntry, Port, find_port};
use crate::{Buffer, Error, Result};

pub struct State {
    ports: Arc<[Port]>,
    /// One for each port, but for those that a run has.
    tensors: Mutex<Vec<Option<Buffer>>>,
}

impl State {
    /// Zeros, on the file's device. It serves all the file's entries.
    pub fn new(loaded: &Loaded) -> Result<State> {
        let ports = loaded.state().clone();
        if ports.is_empty() {
            return Err(Error::invalid("the file has no state: name some with the option :state of ExCubecl.export"));
        }
        let tensors = ports.iter().map(|port| State::initial(port)?.to_device(loaded.device()).map(Some));
        Ok(State { tensors: Mutex::new(tensors.collect::<Result<_>>()?), ports })
    }

    /// What a new state holds for the port, on the host.
    pub fn initial(port: &Port) -> Result<Buffer> {
        Buffer::from_fn(port.ty.flat(), |bytes| {
            bytes.fill(0);
            Ok(())
        })
    }

    /// The two share each tensor until one of them updates it.
    pub fn copy(&self) -> Result<State> {
        let tensors = self.tensors.lock();
        check_whole(&tensors).map(|()| State { ports: self.ports.clone(), tensors: Mutex::new(tensors.clone()) })
    }

    /// The present contents of one tensor, which later runs leave as they are.
    pub fn read(&self, name: &str) -> Result<(&Port, Buffer)> {
        let index = find_port(&self.ports, "state", name)?;
        Ok((&self.ports[index], self.tensors.lock()[index].clone().ok_or_else(is_lent)?))
    }

    /// Gives a tensor for each of the entry's inputs that is state, and lets go of those that its outputs replace.
    pub fn lend(&self, entry: &LoadedEntry) -> Result<Vec<Buffer>> {
        self.check_serves(entry)?;
        let mut tensors = self.tensors.lock();
        check_whole(&tensors)?;
        let lent = self.indices(&entry.inputs).filter_map(|index| tensors[index].clone()).collect();
        self.indices(&entry.outputs).for_each(|index| tensors[index] = None);
        Ok(lent)
    }

    /// Ends the loan, with a tensor for each of the entry's outputs that is state.
    pub fn keep(&self, entry: &LoadedEntry, results: Vec<Buffer>) -> Result<()> {
        self.check_serves(entry)?;
        let mut tensors = self.tensors.lock();
        self.indices(&entry.outputs).zip(results).for_each(|(index, result)| tensors[index] = Some(result));
        Ok(())
    }

    /// Another load of the same file has equal ports.
    fn check_serves(&self, entry: &LoadedEntry) -> Result<()> {
        let serves = Arc::ptr_eq(&self.ports, &entry.state) || self.ports == entry.state;
        if serves { Ok(()) } else { Err(Error::invalid("the state was made for another file")) }
    }

    fn indices(&self, ports: &[Port]) -> impl Iterator<Item = usize> {
        let state = ports.iter().filter(|port| port.is_state);
        state.map(|port| self.ports.partition_point(|held| held.name < port.name))
    }
}

fn check_whole(tensors: &[Option<Buffer>]) -> Result<()> {
    if tensors.iter().all(Option::is_some) { Ok(()) } else { Err(is_lent()) }
}

fn is_lent() -> Error {
    Error::invalid("the state is in use by another run, or was lost with one that did not finish")
}

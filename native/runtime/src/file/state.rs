//! Tensors that go from one run's outputs to the next one's inputs, such as a language model's cache.
//!
//! A run is given the only hold on each tensor that it replaces, so its kernels update that in place. The price is
//! that a run which fails, or is abandoned, takes the state with it. Every later use is then an error.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Loaded, LoadedEntry, Port, find_port};
use crate::{Buffer, Device, Error, Result};

pub struct State {
    origin: Arc<Origin>,
    held: Arc<Mutex<Held>>,
}

/// The load of a file that a state is for.
pub(super) struct Origin {
    /// Tells apart files whose state has the same shapes, such as a model and its fine-tuning.
    pub checksum: u32,
    pub device: Device,
    /// In the order of their names.
    pub ports: Vec<Port>,
}

struct Held {
    /// One for each port, but for those that a run has.
    tensors: Vec<Option<Buffer>>,
    is_lost: bool,
}

/// What a run owes a state. Dropping it unpaid loses the state.
pub struct Loan {
    held: Arc<Mutex<Held>>,
    /// The tensor that each of the entry's outputs replaces, among those that are state.
    owed: Vec<usize>,
}

impl State {
    /// Zeros, on the file's device. It serves all the file's entries.
    pub fn new(loaded: &Loaded) -> Result<State> {
        let origin = &loaded.entries()[0].origin;
        if origin.ports.is_empty() {
            return Err(Error::invalid("the file has no state: name some with the option :state of ExCubecl.export"));
        }
        let tensors = origin.ports.iter().map(|port| State::initial(port)?.to_device(origin.device).map(Some));
        Ok(State::holding(origin, tensors.collect::<Result<_>>()?))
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
        Ok(State::holding(&self.origin, self.held.lock().whole()?.clone()))
    }

    /// The present contents of one tensor, which later runs leave as they are.
    pub fn read(&self, name: &str) -> Result<(&Port, Buffer)> {
        let index = find_port(&self.origin.ports, "state", name)?;
        let tensor = self.held.lock().whole()?[index].clone();
        Ok((&self.origin.ports[index], tensor.expect("a whole state has every tensor")))
    }

    /// Gives a tensor for each of the entry's inputs that is state, and lets go of those that its outputs replace.
    pub fn lend(&self, entry: &LoadedEntry) -> Result<(Vec<Buffer>, Loan)> {
        self.check_serves(&entry.origin)?;
        let mut held = self.held.lock();
        let tensors = held.whole()?;
        let lent = self.indices(&entry.inputs).filter_map(|index| tensors[index].clone()).collect();
        let owed: Vec<_> = self.indices(&entry.outputs).collect();
        owed.iter().for_each(|&index| tensors[index] = None);
        Ok((lent, Loan { held: self.held.clone(), owed }))
    }

    fn holding(origin: &Arc<Origin>, tensors: Vec<Option<Buffer>>) -> State {
        State { origin: origin.clone(), held: Arc::new(Mutex::new(Held { tensors, is_lost: false })) }
    }

    /// Another load of the same file on the same device will do.
    fn check_serves(&self, other: &Arc<Origin>) -> Result<()> {
        let Origin { checksum, device, ports } = &*self.origin;
        if Arc::ptr_eq(&self.origin, other) {
            Ok(())
        } else if (checksum, ports) != (&other.checksum, &other.ports) {
            Err(Error::invalid("the state was made for another file"))
        } else if *device != other.device {
            Err(Error::invalid(format!("the state is on {device}, but the program is on {}", other.device)))
        } else {
            Ok(())
        }
    }

    fn indices(&self, ports: &[Port]) -> impl Iterator<Item = usize> {
        let state = ports.iter().filter(|port| port.is_state);
        state.map(|port| self.origin.ports.partition_point(|held| held.name < port.name))
    }
}

impl Held {
    fn whole(&mut self) -> Result<&mut Vec<Option<Buffer>>> {
        if self.is_lost {
            Err(Error::invalid("the state was lost with a run that did not finish: make a new one, or use a copy"))
        } else if self.tensors.iter().any(Option::is_none) {
            Err(Error::invalid("the state is in use by another run: give each of the two its own"))
        } else {
            Ok(&mut self.tensors)
        }
    }
}

impl Loan {
    /// Takes a tensor for each of the entry's outputs that is state.
    pub fn repay(mut self, results: Vec<Buffer>) {
        if results.len() == self.owed.len() {
            let mut held = self.held.lock();
            self.owed.drain(..).zip(results).for_each(|(index, result)| held.tensors[index] = Some(result));
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !self.owed.is_empty() {
            self.held.lock().is_lost = true;
        }
    }
}

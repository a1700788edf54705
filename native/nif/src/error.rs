//! Why a call ends early, and the `ExCubecl.Error` that says so.

use excubecl_runtime::Error::{Device, Internal, Invalid, OutOfMemory};
use excubecl_runtime::Run;
use rustler::{Env, SchedulerFlags, Term};

use crate::terms::atom;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Error {
    /// With the signature of the kernel that it stopped, if there was one.
    Runtime(excubecl_runtime::Error, Option<Box<str>>),
    Deallocated,
    /// A reference that is none of our resources.
    Unknown,
    /// Not a failure: the call is to be made again on this scheduler.
    Reschedule(SchedulerFlags),
}

impl Error {
    pub fn invalid(message: impl ToString) -> Error {
        excubecl_runtime::Error::invalid(message).into()
    }

    #[cold]
    pub fn during(run: &Run, error: excubecl_runtime::Error) -> Error {
        Error::Runtime(error, run.pending_kernel().map(|kernel| kernel.signature().into()))
    }

    /// The `%ExCubecl.Error{}`.
    pub fn exception<'a>(&self, env: Env<'a>) -> Term<'a> {
        let reason = match self {
            Error::Runtime(Invalid(_), _) => "invalid",
            Error::Runtime(OutOfMemory { .. }, _) => "out_of_memory",
            Error::Runtime(Device(_), _) => "device",
            Error::Runtime(Internal(_), _) | Error::Reschedule(_) => "internal",
            Error::Deallocated => "deallocated",
            Error::Unknown => "unreachable",
        };
        map!(env, {
            __struct__: atom(env, "Elixir.ExCubecl.Error"),
            __exception__: true,
            reason: atom(env, reason),
            message: self.to_string(),
        })
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        if let Error::Runtime(error, kernel) = self {
            error.fmt(formatter)?;
            kernel.iter().try_for_each(|kernel| write!(formatter, ", in the kernel {kernel}"))?;
        }
        formatter.write_str(match self {
            Error::Runtime(OutOfMemory { .. }, _) => {
                ". Use smaller tensors, or free some with Nx.backend_deallocate/1. ExCubecl.stats/0 says how much is \
                 in use"
            }
            Error::Runtime(..) => "",
            Error::Deallocated => {
                "the tensor has been deallocated, transferred or donated. Use Nx.backend_copy/2 to keep one that is \
                 needed again"
            }
            Error::Unknown => {
                "the reference is not to a live tensor or program of this node: it was freed, is another node's, or \
                 was read from disk. Use Nx.serialize/2 to store a tensor, or Nx.backend_copy/2 with \
                 Nx.BinaryBackend before sending it"
            }
            Error::Reschedule(_) => "a call asked for another scheduler too late",
        })
    }
}

impl<E: Into<excubecl_runtime::Error>> From<E> for Error {
    fn from(error: E) -> Error {
        Error::Runtime(error.into(), None)
    }
}

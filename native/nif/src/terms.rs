//! The Elixir forms of the values that several NIFs take and give.

use excubecl_ir::DType;
use excubecl_runtime::Device;
use rustler::{Atom, Decoder, Encoder, Env, Resource, Term};

use crate::call::require;
use crate::error::{Error, Result};

rustler::atoms! { cpu, gpu }

/// Reading more list items than this is too long for a normal scheduler.
pub const MAX_INLINE_ITEMS: usize = 1024;

/// A map with atom keys.
macro_rules! map {
    ($env:expr, { $($key:ident: $value:expr),* $(,)? }) => {{
        let keys = [$($crate::terms::atom($env, stringify!($key))),*];
        let values = [$(rustler::Encoder::encode(&$value, $env)),*];
        rustler::Term::map_from_term_arrays($env, &keys, &values).expect("the keys are distinct")
    }};
}

pub fn atom<'a>(env: Env<'a>, name: &str) -> Term<'a> {
    Atom::from_str(env, name).expect("our own names are short").to_term(env)
}

/// `expected` says what the term should have been.
pub fn decode<'a, T: Decoder<'a>>(term: Term<'a>, expected: &str) -> Result<T> {
    term.decode().map_err(|_| unexpected(term, expected))
}

/// Names only the term's type, because it may be huge.
pub fn unexpected(term: Term, expected: &str) -> Error {
    let kind = format!("{:?}", term.get_type()).to_lowercase();
    Error::invalid(format!("expected {expected}, got a term of type {kind}"))
}

pub fn resource<'a, T: Resource>(term: Term<'a>, expected: &str) -> Result<&'a T> {
    term.try_get_resource().ok_or_else(|| if term.is_ref() { Error::Unknown } else { unexpected(term, expected) })
}

/// Reads the items of a proper list, on a dirty scheduler if they are many.
pub fn items<'a, T>(
    mut list: Term<'a>,
    expected: &str,
    read: impl Fn(Term<'a>) -> Result<T>,
) -> impl Iterator<Item = Result<T>> {
    (0..).map_while(move |count| {
        (!list.is_empty_list()).then(|| {
            let item;
            (item, list) = list.list_get_cell().map_err(|_| unexpected(list, expected))?;
            if count == MAX_INLINE_ITEMS {
                require(Device::Cpu)?;
            }
            read(item)
        })
    })
}

pub fn decode_device(term: Term) -> Result<Device> {
    match term.decode::<(Atom, usize)>() {
        Ok((tag, index)) if tag == gpu() => Ok(Device::Gpu(index)),
        _ if cpu() == term => Ok(Device::Cpu),
        _ => Err(unexpected(term, "a device: :cpu or {:gpu, index}")),
    }
}

pub fn encode_device(env: Env, device: Device) -> Term {
    match device {
        Device::Cpu => cpu().encode(env),
        Device::Gpu(index) => (gpu(), index).encode(env),
    }
}

/// In the order of [`DType::ALL`].
fn dtype_atoms(env: Env) -> &'static [Atom] {
    static ATOMS: std::sync::OnceLock<[Atom; DType::ALL.len()]> = std::sync::OnceLock::new();
    ATOMS.get_or_init(|| DType::ALL.map(|dtype| Atom::from_str(env, &dtype.to_string()).expect("the name is short")))
}

pub fn decode_dtype(term: Term) -> Result<DType> {
    let index = dtype_atoms(term.get_env()).iter().position(|&atom| atom == term);
    index.map(|index| DType::ALL[index]).ok_or_else(|| unexpected(term, "an element type such as :f32"))
}

pub fn encode_dtype(env: Env, dtype: DType) -> Term {
    dtype_atoms(env)[dtype as usize].encode(env)
}

//! Elixir's numbers as stored elements.

use excubecl_ir::{DType, Type};
use excubecl_runtime::Buffer;
use rustler::{Env, Term};

use crate::error::{Error, Result};
use crate::storage::encode_on;
use crate::terms::{decode_device, decode_dtype, items, unexpected};

export!(storage_from_numbers / 3);

rustler::atoms! { nan, infinity, neg_infinity }

pub fn number(term: Term) -> Option<f64> {
    let specials = || [(nan(), f64::NAN), (infinity(), f64::INFINITY), (neg_infinity(), f64::NEG_INFINITY)];
    let finite = term.decode().ok().or_else(|| term.decode::<i128>().ok().map(|integer| integer as f64));
    finite.or_else(|| specials().into_iter().find(|(atom, _)| *atom == term).map(|(_, value)| value))
}

/// The element's bits, as they are stored.
fn element(term: Term, dtype: DType) -> Result<u64> {
    if dtype.is_float() {
        let value = number(term).ok_or_else(|| unexpected(term, "a number"))?;
        return Ok(if dtype == DType::F64 { value.to_bits() } else { dtype.encode(value as f32).into() });
    }
    let (least, greatest) = dtype.integer_range();
    let expected = || format!("an integer from {least} to {greatest} for {dtype}");
    match term.decode::<i128>() {
        Ok(integer) if (least..=greatest).contains(&integer) => Ok(integer as u64),
        Ok(integer) => Err(Error::invalid(format!("expected {}, got {integer}", expected()))),
        Err(_) => Err(unexpected(term, &expected())),
    }
}

fn storage_from_numbers<'a>(env: Env<'a>, [list, dtype, device]: [Term<'a>; 3]) -> Result<Term<'a>> {
    let (dtype, device) = (decode_dtype(dtype)?, decode_device(device)?);
    let len = items(list, "a list of numbers", Ok).try_fold(0, |len, item| item.map(|_| len + 1))?;
    let mut outcome: Result<()> = Ok(());
    let host = Buffer::from_fn(Type::new(dtype, len), |bytes| {
        let elements = items(list, "a list of numbers", |item| element(item, dtype));
        outcome = bytes
            .chunks_exact_mut(dtype.size())
            .zip(elements)
            .try_for_each(|(place, bits)| bits.map(|bits| place.copy_from_slice(&bits.to_le_bytes()[..dtype.size()])));
        Ok(())
    })?;
    outcome?;
    encode_on(env, host, device)
}

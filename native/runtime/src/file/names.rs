//! Finding entries, inputs and outputs by name, with errors that say which names there are.

use super::Port;
use crate::{Error, Result};

/// A language model's cache alone has over a hundred.
const MAX_LISTED: usize = 8;

/// The position of the named entry, or with no name that of the only one.
pub fn find_entry(names: &[&str], name: Option<&str>) -> Result<usize> {
    match name {
        Some(name) => names.iter().position(|&known| known == name).ok_or_else(|| unknown("entry", name, names)),
        None if names.len() == 1 => Ok(0),
        None => Err(Error::invalid(format!("the file has several entries, so choose one of {}", listing(names)))),
    }
}

/// The position of the named port, which errors call a `noun`.
pub fn find_port(ports: &[Port], noun: &str, name: &str) -> Result<usize> {
    ports.iter().position(|port| port.name == name).ok_or_else(|| {
        let [plain, state] = [false, true].map(|is_state| ports.iter().filter(move |port| port.is_state == is_state));
        unknown(noun, name, &plain.chain(state).map(|port| &port.name[..]).collect::<Vec<_>>())
    })
}

/// For each port, what is given under its name.
pub fn by_name<'a, T>(
    ports: &[Port],
    noun: &str,
    given: impl IntoIterator<Item = (&'a str, T)>,
) -> Result<Vec<Option<T>>> {
    let mut ordered: Vec<_> = ports.iter().map(|_| None).collect();
    for (name, value) in given {
        if ordered[find_port(ports, noun, name)?].replace(value).is_some() {
            return Err(Error::invalid(format!("the {noun} {name} is given twice")));
        }
    }
    Ok(ordered)
}

/// The error for an input that was not given.
pub fn missing(Port { name, ty, is_state }: &Port) -> Error {
    let advice = if *is_state { ", or a state that holds it" } else { "" };
    Error::invalid(format!("the input {name} is missing: expected a {ty}{advice}"))
}

fn unknown(noun: &str, name: &str, names: &[&str]) -> Error {
    let known = if names.is_empty() { "there are none".into() } else { format!("expected one of {}", listing(names)) };
    Error::invalid(format!("there is no {noun} {name:?}: {known}"))
}

fn listing(names: &[&str]) -> String {
    match names.split_at_checked(MAX_LISTED) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

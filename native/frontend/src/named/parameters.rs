//! A named kernel's parameters. They are part of the key of its compiled program.

use std::fmt::{Display, Formatter};
use std::hash::{Hash, Hasher};

use excubecl_ir::Dims;

#[derive(Clone, Debug)]
pub enum Parameter {
    /// One number, or a list of them.
    Numbers(Vec<f64>),
    Word(String),
}

/// Parameters by name. Collect one from `(name, parameter)` pairs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Parameters(Vec<(String, Parameter)>);

impl PartialEq for Parameter {
    fn eq(&self, other: &Parameter) -> bool {
        match (self, other) {
            (Parameter::Numbers(a), Parameter::Numbers(b)) => {
                a.iter().map(|a| a.to_bits()).eq(b.iter().map(|b| b.to_bits()))
            }
            (Parameter::Word(a), Parameter::Word(b)) => a == b,
            _ => false,
        }
    }
}

impl Eq for Parameter {}

impl Hash for Parameter {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Parameter::Numbers(numbers) => numbers.iter().for_each(|number| number.to_bits().hash(state)),
            Parameter::Word(word) => word.hash(state),
        }
    }
}

impl Display for Parameter {
    fn fmt(&self, formatter: &mut Formatter) -> std::fmt::Result {
        match self {
            Parameter::Numbers(numbers) if numbers.len() == 1 => write!(formatter, "{}", numbers[0]),
            Parameter::Numbers(numbers) => {
                write!(formatter, "[{}]", numbers.iter().map(f64::to_string).collect::<Vec<_>>().join(", "))
            }
            Parameter::Word(word) => write!(formatter, "{word:?}"),
        }
    }
}

impl FromIterator<(String, Parameter)> for Parameters {
    fn from_iter<I: IntoIterator<Item = (String, Parameter)>>(pairs: I) -> Parameters {
        Parameters(pairs.into_iter().collect())
    }
}

impl Parameters {
    pub(super) fn allow_only(&self, known: &[&str]) -> Result<(), String> {
        match self.0.iter().find(|(name, _)| !known.contains(&name.as_str())) {
            None => Ok(()),
            Some((name, _)) if known.is_empty() => Err(format!("no parameters, got {name:?}")),
            Some((name, _)) => Err(format!("no parameter but {}, got {name:?}", known.join(" and "))),
        }
    }

    /// What `parse` makes of the parameter, if it was given. `expected` describes what `parse` accepts.
    pub(super) fn get<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&Parameter) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let given = self.0.iter().find(|(own, _)| own == name);
        given.map(|(_, value)| parse(value).ok_or_else(|| format!("{name} to be {expected}, got {value}"))).transpose()
    }

    /// The value that goes with the given word, by default the first.
    pub(super) fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T, String> {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        let chosen = self.get(name, &words.join(" or "), |value| choices.iter().find(|(word, _)| value.is(word)))?;
        Ok(chosen.unwrap_or(&choices[0]).1)
    }
}

impl Parameter {
    pub(super) fn is(&self, word: &str) -> bool {
        matches!(self, Parameter::Word(own) if own == word)
    }

    /// Its one finite number.
    pub(super) fn number(&self) -> Option<f64> {
        match self {
            Parameter::Numbers(numbers) if numbers.len() == 1 && numbers[0].is_finite() => Some(numbers[0]),
            _ => None,
        }
    }

    pub(super) fn numbers(&self) -> Option<&[f64]> {
        if let Parameter::Numbers(numbers) = self { Some(numbers) } else { None }
    }

    fn integers(&self) -> Option<Vec<isize>> {
        self.numbers()?.iter().map(|&number| (f64::from(number as i32) == number).then_some(number as isize)).collect()
    }

    pub(super) fn sizes(&self) -> Option<Dims> {
        self.integers()?.into_iter().map(|integer| integer.try_into().ok()).collect()
    }

    /// Distinct axes below `rank`. Negative ones count from the end.
    pub(super) fn axes(&self, rank: usize) -> Option<Dims> {
        let mut axes = Dims::new();
        for integer in self.integers()? {
            let axis = if integer < 0 { rank.checked_add_signed(integer)? } else { integer as usize };
            axes.push(Some(axis).filter(|axis| *axis < rank && !axes.contains(axis))?);
        }
        Some(axes)
    }
}

//! Metal and DirectX compile with fast math, which a software adapter does not. So these tests take its liberties with
//! the WGSL themselves: they reorder sums, and answer questions about a result's bits as if it had to be finite.

use std::collections::HashMap;

use excubecl_ir::DType::{BF16, F8E4M3, F16, F32, S32};

use crate::elementwise::{check_binary_ops, check_unary_ops, pairs};
use crate::harness::{Check, Tolerance};

/// The second puts what is subtracted first, so that nothing cancels early.
const LIBERTIES: [fn(&str) -> String; 2] = [|wgsl| loosened(wgsl, <[_]>::reverse), |wgsl| loosened(wgsl, <[_]>::sort)];

const FINITE: &str = "fn finite(bits: u32) -> u32 { return select(bits, 0u, (~bits & 0x7f800000u) == 0u); }\n";

/// What has been read of a shader. CubeCL writes one operation to a line, and declares no types.
#[derive(Default)]
struct Definitions<'a> {
    floats: HashMap<&'a str, &'a str>,
    others: HashMap<&'a str, &'a str>,
}

/// The function or operator of an expression, and its operands.
fn parse(expression: &str) -> (&str, Vec<&str>) {
    match (Vec::from_iter(expression.split(' ')).as_slice(), expression.split_once('(')) {
        (&[a, operator, b], _) if !a.contains('(') => (operator, vec![a, b]),
        (_, Some((function, rest))) => (function, rest.trim_end_matches(')').split(", ").collect()),
        _ => expression.strip_prefix('-').map_or(("", vec![]), |operand| ("negate", vec![operand])),
    }
}

fn is_comparison(operator: &str) -> bool {
    matches!(operator, "<" | "<=" | ">" | ">=" | "==" | "!=")
}

impl<'a> Definitions<'a> {
    fn add(&mut self, name: &'a str, expression: &'a str) {
        let is_float = match parse(expression) {
            ("f32" | "bitcast<f32>", _) => true,
            (op, _) if is_comparison(op) || op.contains("32") => false,
            (_, operands) => operands.iter().any(|operand| self.floats.contains_key(operand)),
        };
        if is_float { &mut self.floats } else { &mut self.others }.insert(name, expression);
    }

    /// The signed terms of a float, through every sum that leads to it.
    fn terms(&self, name: &str, sign: &'static str) -> Vec<String> {
        let opposite = if sign.is_empty() { "-" } else { "" };
        match self.floats.get(name).map(|expression| parse(expression)) {
            Some(("+", of)) => [self.terms(of[0], sign), self.terms(of[1], sign)].concat(),
            Some(("-", of)) => [self.terms(of[0], sign), self.terms(of[1], opposite)].concat(),
            Some(("negate", of)) => self.terms(of[0], opposite),
            Some(("fma", of)) => [vec![format!("{sign}{} * {}", of[0], of[1])], self.terms(of[2], sign)].concat(),
            _ => vec![format!("{sign}{name}")],
        }
    }

    /// An integer, as it would be if no float operation gave an infinity or a NaN.
    fn assuming_finite(&self, name: &str) -> String {
        let is_computed = |float: &str| self.floats.get(float).is_some_and(|made| !made.starts_with("bitcast"));
        match self.others.get(name).map(|expression| parse(expression)) {
            Some(("bitcast<u32>", of)) if is_computed(of[0]) => format!("finite({name})"),
            Some(("&", of)) => format!("({} & {})", self.assuming_finite(of[0]), of[1]),
            Some((op @ ("min" | "max"), of)) => {
                format!("{op}({}, {})", self.assuming_finite(of[0]), self.assuming_finite(of[1]))
            }
            _ => name.into(),
        }
    }

    fn loosened(&self, name: &str, expression: &str, reorder: fn(&mut [String])) -> String {
        let defined = |name| self.floats.get(name).map(|expression| parse(expression));
        match parse(expression) {
            (op, of) if is_comparison(op) => match defined(of[0]) {
                Some(("-", parts)) => format!("{} {op} {} + {}", parts[0], parts[1], of[1]),
                _ => format!("{} {op} {}", self.assuming_finite(of[0]), self.assuming_finite(of[1])),
            },
            ("+" | "-" | "fma", _) if self.floats.contains_key(name) => {
                let mut terms = self.terms(name, "");
                reorder(&mut terms);
                terms.join(" + ")
            }
            _ => expression.into(),
        }
    }
}

fn loosened(wgsl: &str, reorder: fn(&mut [String])) -> String {
    let (mut definitions, mut loosened) = (Definitions::default(), FINITE.to_owned());
    for line in wgsl.lines() {
        match line.trim().strip_prefix("let ").and_then(|rest| rest.strip_suffix(';')?.split_once(" = ")) {
            Some((name, expression)) => {
                definitions.add(name, expression);
                loosened += &format!("let {name} = {};\n", definitions.loosened(name, expression, reorder));
            }
            None => loosened += &format!("{line}\n"),
        }
    }
    assert!(!definitions.floats.is_empty(), "no float was recognised");
    loosened
}

#[test]
fn the_liberties_are_taken() {
    let lines = ["a = f32(1.0)", "b = a - a", "c = fma(a, a, b)", "d = bitcast<u32>(c)", "e = d & m", "f = e > m"];
    let loosened = LIBERTIES[0](&lines.map(|line| format!("let {line};\n")).concat());
    assert!(loosened.contains("c = -a + a + a * a;") && loosened.contains("f = (finite(d) & m) > m;"), "{loosened}");
}

#[test]
fn functions_keep_their_bounds_and_special_values() {
    for edit in LIBERTIES.map(Some) {
        check_unary_ops(F32, edit);
        check_binary_ops(F32, edit);
    }
}

#[test]
fn a_special_result_is_seen_by_what_reads_it() {
    let shape = [pairs(F32)[0].len()];
    let check = Check::new("readers of a product", Tolerance::Exact).portable().with(pairs(F32));
    Check { edit: Some(LIBERTIES[0]), ..check }.run(|b| {
        let product = b.parameter(F32, &shape) * b.parameter(F32, &shape);
        let casts = [BF16, F16, F8E4M3, S32].map(|dtype| product.cast(dtype));
        casts.into_iter().chain([product.max(1.0).not_equal(product)]).collect()
    });
}

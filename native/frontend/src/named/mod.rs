//! The kernels that callers run by name on buffers. Each checks its call, then builds its part of a graph.

mod array;
mod colour;
mod image;
mod parameters;
mod resize;
mod stencil;

use excubecl_ir::{DType, Reduction, TensorType, Unary};

use crate::{Error, Tensor};
pub use parameters::{Parameter, Parameters};

/// What a kernel gives, or what it expected instead, to follow the words "expects".
type Built<'b> = Result<Tensor<'b>, String>;

/// One use of a kernel. It has as many inputs as the kernel takes, and only parameters that the kernel knows.
struct Call<'a, 'b> {
    inputs: &'a [Tensor<'b>],
    output: &'a TensorType,
    parameters: &'a Parameters,
}

struct Definition {
    name: &'static str,
    inputs: (usize, usize),
    parameters: &'static [&'static str],
    build: for<'b> fn(&Call<'_, 'b>) -> Built<'b>,
}

const fn kernel(
    name: &'static str,
    inputs: (usize, usize),
    parameters: &'static [&'static str],
    build: for<'b> fn(&Call<'_, 'b>) -> Built<'b>,
) -> Definition {
    Definition { name, inputs, parameters, build }
}

const ANY: usize = usize::MAX;

const KERNELS: &[Definition] = &[
    kernel("elementwise_add", (1, ANY), &[], |call| array::fold(call, |a, b| a + b)),
    kernel("elementwise_sub", (2, 2), &[], |call| array::fold(call, |a, b| a - b)),
    kernel("elementwise_mul", (1, ANY), &[], |call| array::fold(call, |a, b| a * b)),
    kernel("elementwise_div", (2, 2), &[], |call| array::fold(call, |a, b| a / b)),
    kernel("relu", (1, 1), &[], |call| Ok(call.inputs[0].max(0.0))),
    kernel("sigmoid", (1, 1), &[], |call| Ok(array::float(call.inputs[0])?.unary(Unary::Sigmoid))),
    kernel("tanh", (1, 1), &[], |call| Ok(array::float(call.inputs[0])?.unary(Unary::Tanh))),
    kernel("softmax", (1, 1), &["axis"], array::softmax),
    kernel("layer_norm", (1, 3), &["epsilon"], array::layer_norm),
    kernel("matmul", (2, 2), &[], array::matmul),
    kernel("conv2d", (2, 3), &["strides", "padding"], array::conv2d),
    kernel("reduce_sum", (1, 1), &["axes"], |call| array::reduce(call, Reduction::Sum)),
    kernel("reduce_max", (1, 1), &["axes"], |call| array::reduce(call, Reduction::Max)),
    kernel("reduce_min", (1, 1), &["axes"], |call| array::reduce(call, Reduction::Min)),
    kernel("transpose", (1, 1), &["axes"], array::transpose),
    kernel("reshape", (1, 1), &[], array::reshape),
    kernel("cast", (1, 1), &[], |call| Ok(call.inputs[0].cast(call.output.dtype))),
    kernel("normalize", (1, 1), &["scale", "mean", "std", "axis"], array::normalize),
    kernel("gaussian_blur", (1, 1), &["size", "sigma"], stencil::gaussian_blur),
    kernel("blur", (1, 1), &["size", "sigma"], stencil::gaussian_blur),
    kernel("sobel", (1, 1), &[], stencil::sobel),
    kernel("resize", (1, 1), &["method", "antialias"], resize::resize),
    kernel("crop", (1, 1), &["top", "left"], image::crop),
    kernel("nv12_to_rgb", (2, 2), &["matrix", "range"], colour::nv12_to_rgb),
    kernel("rgb_to_gray", (1, 1), &["matrix"], colour::rgb_to_gray),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    KERNELS.iter().map(|kernel| kernel.name)
}

/// The kernel's result, of exactly the output's type, or an error that says what it expected.
pub fn build<'b>(
    name: &str,
    inputs: &[Tensor<'b>],
    output: &TensorType,
    parameters: &Parameters,
) -> Result<Tensor<'b>, Error> {
    let Some(kernel) = KERNELS.iter().find(|kernel| kernel.name == name) else {
        return Err(Error(format!(
            "unknown kernel {name:?}: expected one of {}",
            names().collect::<Vec<_>>().join(", ")
        )));
    };
    let result = kernel.call(&Call { inputs, output, parameters });
    result.map_err(|expected| Error(format!("{name} expects {expected}")))
}

impl Definition {
    fn call<'b>(&self, call: &Call<'_, 'b>) -> Built<'b> {
        let ((least, most), count) = (self.inputs, call.inputs.len());
        require((least..=most).contains(&count), || match self.inputs {
            (1, 1) => format!("1 input, got {count}"),
            (_, ANY) => format!("{least} or more inputs, got {count}"),
            _ if least == most => format!("{least} inputs, got {count}"),
            _ => format!("{least} to {most} inputs, got {count}"),
        })?;
        call.parameters.allow_only(self.parameters)?;
        let result = (self.build)(call)?;
        result.builder().check().map_err(|fault| format!("operands that fit, but {fault}"))?;
        require(result.tensor_type() == *call.output, || format!("an output of {result:?}, got {}", call.output))?;
        Ok(result)
    }
}

fn require(condition: bool, expected: impl FnOnce() -> String) -> Result<(), String> {
    if condition { Ok(()) } else { Err(expected()) }
}

/// Checks that an input, described as `role`, has exactly this type and shape.
fn shaped<'b>(input: Tensor<'b>, role: &str, dtype: DType, shape: &[usize]) -> Built<'b> {
    let expected = TensorType::real(dtype, shape);
    require(input.tensor_type() == expected, || format!("{role} of {expected}, got {input:?}"))?;
    Ok(input)
}

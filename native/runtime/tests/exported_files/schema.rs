//! A file is the postcard form of the IR's types, so changing one of them changes the format.

use excubecl_gpu::{Command, GpuKernel};
use excubecl_ir::*;
use excubecl_runtime::file::{DeviceKind, Manifest, ManifestVersion1};
use serde_reflection::{ContainerFormat, Format, Named, Tracer, TracerConfig, VariantFormat};

use crate::{kept, scratch};

#[test]
fn no_stored_type_has_changed() {
    let mut tracer = Tracer::new(TracerConfig::default());
    macro_rules! trace {
        ($($ty:ty),*) => { $(tracer.trace_simple_type::<$ty>().unwrap();)* };
    }
    // Each enum is named, because tracing follows only the first variant of one that it meets inside another type.
    trace!(DType, Lane, Unary, Binary, Compare, Reduction, SortOutput, Decomposition, Routine, Instruction, Body, Step);
    trace!(KeyTest, DeviceKind, Command, Manifest, ManifestVersion1, Program, Precision, GpuKernel);
    let mut types = tracer.registry().unwrap();
    // The op table itself fixes the numbers of the ops that came after these.
    for (table, last) in [("Unary", Unary::PopulationCount as u32), ("Binary", Binary::RightShift as u32)] {
        let Some(ContainerFormat::Enum(ops)) = types.get_mut(table) else { panic!("{table} is not an enum") };
        ops.retain(|&number, _| number <= last);
    }
    let schema: String = types.iter().map(|(name, ty)| format!("{name} = {}\n", container(ty))).collect();
    std::fs::write(scratch("schema.txt"), &schema).unwrap();
    assert!(
        schema == std::fs::read_to_string(kept("schema.txt")).unwrap_or_default(),
        "the format has changed: compare {} with the kept schema.txt. Keep the new one if it only renames things or \
         appends variants. Anything else needs a new format version.",
        scratch("schema.txt").display(),
    );
}

fn container(ty: &ContainerFormat) -> String {
    match ty {
        ContainerFormat::UnitStruct => tuple(&[]),
        ContainerFormat::NewTypeStruct(inner) => format(inner),
        ContainerFormat::TupleStruct(items) => tuple(items),
        ContainerFormat::Struct(named) => fields(named),
        ContainerFormat::Enum(variants) => {
            let line = |(tag, Named { name, value }): (_, &Named<_>)| format!("\n  {tag} {name}{}", variant(value));
            format!("one of{}", variants.iter().map(line).collect::<String>())
        }
    }
}

fn variant(payload: &VariantFormat) -> String {
    match payload {
        VariantFormat::NewType(inner) => format!("({})", format(inner)),
        VariantFormat::Tuple(items) => tuple(items),
        VariantFormat::Struct(named) => format!(" {}", fields(named)),
        _ => String::new(),
    }
}

fn fields(named: &[Named<Format>]) -> String {
    let fields: Vec<_> = named.iter().map(|field| format!("{}: {}", field.name, format(&field.value))).collect();
    format!("{{ {} }}", fields.join(", "))
}

fn tuple(items: &[Format]) -> String {
    format!("({})", items.iter().map(format).collect::<Vec<_>>().join(", "))
}

fn format(ty: &Format) -> String {
    match ty {
        Format::TypeName(name) => name.clone(),
        Format::Option(inner) => format!("{}?", format(inner)),
        Format::Seq(item) => format!("[{}]", format(item)),
        Format::Tuple(items) => tuple(items),
        Format::TupleArray { content, size } => format!("[{}; {size}]", format(content)),
        primitive => format!("{primitive:?}").to_lowercase(),
    }
}

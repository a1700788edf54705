//! `make header` runs this with `EXCUBECL_UPDATE` set, which writes the header instead of comparing it.

use std::path::Path;

#[test]
fn the_header_is_current() {
    let ffi = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let config = cbindgen::Config::from_file(ffi.join("header/cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(ffi.join("src/lib.rs")).generate().unwrap();
    let mut generated = Vec::new();
    bindings.write(&mut generated);

    let header = ffi.join("include/ex_cubecl.h");
    if std::env::var_os("EXCUBECL_UPDATE").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    assert!(std::fs::read(header).unwrap() == generated, "ex_cubecl.h is stale: run `make header`");
}

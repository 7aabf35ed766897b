//! Writes a check for each declaration in `sys.rs`, so that none can be left out.

use std::fmt::Write;
use std::process::Command;

const BINDINGS: &str = "../../src/transport/verbs/sys.rs";

/// Where rdma-sys has the constant `name`. It lacks those of the header's unnamed enums.
fn reference(name: &str) -> Option<String> {
    let module = |module: &str| Some(format!("{module}::{name}"));
    let flag = |set: &str| Some(format!("{set}::{name}.0"));
    match name.split('_').nth(1)? {
        "ACCESS" => flag("ibv_access_flags"),
        "QP" => flag("ibv_qp_attr_mask"),
        "SEND" => flag("ibv_send_flags"),
        "FORK" => Some(name.to_owned()),
        "PORT" => module("ibv_port_state"),
        "QPS" => module("ibv_qp_state"),
        "QPT" => module("ibv_qp_type"),
        "TRANSPORT" => module("ibv_transport_type"),
        "WC" => module("ibv_wc_status"),
        "WR" => module("ibv_wr_opcode"),
        _ => None,
    }
}

/// The path of our `field` in rdma-sys, which spells out the header's unions.
fn path(field: &str) -> &str {
    match field {
        "imm_data" => "imm_data_invalidated_rkey_union.imm_data",
        "remote_addr" => "wr.rdma.remote_addr",
        field => field,
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={BINDINGS}");
    let (mut checks, mut header_checks) = (String::new(), String::new());
    let (mut current, mut is_whole) = (None, true);
    let source = std::fs::read_to_string(BINDINGS)?;
    for line in source.lines() {
        let words: Vec<&str> = line
            .split([' ', ':', '('])
            .filter(|word| !word.is_empty())
            .collect();
        match (&words[..], current) {
            (["pub", "const", name, ..], _) => match reference(name) {
                Some(theirs) => writeln!(
                    checks,
                    "same!(sys::{name} as i64, rdma_sys::{theirs} as i64);"
                )?,
                None => {
                    let value = line
                        .split(['=', ';'])
                        .nth(1)
                        .ok_or("a constant has no value")?;
                    writeln!(
                        header_checks,
                        "_Static_assert({name} =={value}, \"{name}\");"
                    )?;
                }
            },
            (["pub", "struct", name, "{"], _) if name.starts_with("ibv_") => {
                (current, is_whole) = (Some(*name), true);
            }
            (["pub", "rkey", ..], Some("ibv_send_wr")) => {
                checks += "field!(ibv_send_wr, rkey, wr.rdma.rkey);\n";
            }
            (["pub", "ops", ..], Some(name)) => writeln!(checks, "offset!({name}, ops, ops);")?,
            (["pub", field, ..], Some(name)) => {
                writeln!(checks, "field!({name}, {field}, {});", path(field))?
            }
            (["_rest", ..], Some(_)) => is_whole = false,
            (["}"], Some(name)) => {
                if is_whole {
                    writeln!(checks, "layout!({name});")?;
                }
                current = None;
            }
            ([name, ..], None)
                if name.starts_with("ibv_") && line.starts_with(&format!("    {name}(")) =>
            {
                writeln!(checks, "function!({name});")?;
            }
            _ => {}
        }
    }
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("checks.rs"), format!("{{\n{checks}}}\n"))?;
    std::fs::write(
        out.join("checks.c"),
        format!("#include <infiniband/verbs.h>\n{header_checks}"),
    )?;
    let compiled = Command::new("cc")
        .arg("-fsyntax-only")
        .arg(out.join("checks.c"))
        .status()?;
    assert!(compiled.success(), "a constant differs from the header's");
    Ok(())
}

//! `farspan report`.

mod page;
mod totals;

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use farspan::{Error, Result};

pub fn write(trace: &Path, output: Option<PathBuf>) -> Result<()> {
    let job = totals::read(trace)
        .map_err(|cause| Error::other(format!("{}: {cause}", trace.display())))?;
    let output = output.unwrap_or_else(|| trace.with_extension("html"));
    if output.canonicalize().ok() == Some(trace.canonicalize()?) {
        let output = output.display();
        return Err(Error::other(format!(
            "{output} is the trace itself: name another page with -o"
        )));
    }
    let name = trace.file_name().unwrap_or_default().to_string_lossy();
    std::fs::write(&output, page::render(&name, &job))
        .map_err(|cause| Error::other(format!("cannot write {}: {cause}", output.display())))?;
    Ok(writeln!(stdout(), "wrote {}", output.display())?)
}

//! The specification's environment variables.

use farspan::{Error, Result};

const HELP: &str = "\
SHMEM_VERSION         if set, print the library's version at start-up
SHMEM_INFO            if set, print this text at start-up
SHMEM_SYMMETRIC_SIZE  a size such as 512M or 1.5G; never needed, since the heap grows on demand
SHMEM_DEBUG           if set, report each PE's place and why an allocation or a split failed
Each may also start with SMA_. The FARSPAN_ variables apply as well.";

/// The value of `SHMEM_name`, or else of its older form.
fn variable(name: &str) -> Option<(String, String)> {
    ["SHMEM_", "SMA_"].iter().find_map(|prefix| {
        let name = format!("{prefix}{name}");
        let value = std::env::var_os(&name)?;
        Some((name, value.to_string_lossy().into_owned()))
    })
}

pub fn is_debugging() -> bool {
    variable("DEBUG").is_some()
}

/// The heap has no fixed size, but a bad value must be reported.
pub fn check_symmetric_size() -> Result<()> {
    let Some((name, value)) = variable("SYMMETRIC_SIZE") else {
        return Ok(());
    };
    // Whatever follows the first suffix is ignored.
    let number = value
        .trim()
        .split(['k', 'K', 'm', 'M', 'g', 'G', 't', 'T'])
        .next();
    match number.and_then(|number| number.parse::<f64>().ok()) {
        Some(number) if number.is_finite() && number >= 0.0 => Ok(()),
        _ if value.is_empty() => Ok(()),
        _ => Err(Error::Invalid(format!(
            "{name}={value:?} is not valid: use a number of bytes, with K, M, G or T if you like"
        ))),
    }
}

/// Prints what the variables ask for. One PE calls it.
pub fn print_information() {
    let wants_help = variable("INFO").is_some();
    if wants_help || variable("VERSION").is_some() {
        println!("farspan {}, OpenSHMEM 1.6", env!("CARGO_PKG_VERSION"));
    }
    if wants_help {
        println!("{HELP}");
    }
}

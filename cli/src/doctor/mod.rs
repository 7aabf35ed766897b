//! `farspan doctor`. It looks at the host, and learns the routes by running small jobs.

mod host;
mod jobs;

use std::fmt;
use std::io::{Write, stdout};

use farspan::{Op, Options, Result};
pub use jobs::trial;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Fine,
    /// Jobs run, but perhaps not as they could.
    Note,
    Broken,
}

#[derive(Default)]
struct Findings {
    text: String,
    broken: usize,
}

impl Findings {
    fn section(&mut self, title: impl fmt::Display) {
        self.text += &format!("{title}\n");
    }

    fn add(&mut self, verdict: Verdict, fact: impl fmt::Display) {
        self.broken += usize::from(verdict == Verdict::Broken);
        let label = ["ok", "note", "BROKEN"][verdict as usize];
        self.text += &format!(
            "  {label:8}{}\n",
            fact.to_string().replace('\n', "\n          ")
        );
    }

    fn fine(&mut self, fact: impl fmt::Display) {
        self.add(Verdict::Fine, fact);
    }

    fn mend(&mut self, verdict: Verdict, fact: impl fmt::Display, remedy: &str) {
        self.add(verdict, format!("{fact}\nto mend: {remedy}"));
    }

    fn print(&mut self) -> Result<()> {
        Ok(stdout().write_all(std::mem::take(&mut self.text).as_bytes())?)
    }

    fn conclude(&mut self) -> Result<()> {
        self.section(match self.broken {
            0 => "Nothing is broken.".to_owned(),
            count => format!("Found {}.", crate::units::counted(count, "problem")),
        });
        self.print()
    }
}

/// Returns whether nothing is broken.
pub fn examine() -> Result<bool> {
    let mut findings = Findings::default();
    let options = host::settings(&mut findings);
    host::limits(&mut findings);
    host::interfaces(&mut findings, options.as_ref());
    let has_port = host::rdma(&mut findings);
    host::fabric(&mut findings, options.as_ref());
    jobs::mpi_library(&mut findings);
    match options {
        Some(options) if farspan::raw::has_launcher() => return examine_job(findings, options),
        Some(_) => {
            findings.print()?;
            jobs::mpi_launcher(&mut findings);
            jobs::local_routes(&mut findings, has_port);
        }
        None => {}
    }
    findings.conclude()?;
    Ok(findings.broken == 0)
}

/// Collective. Rank 0 prints the findings of each node's first rank.
fn examine_job(mut findings: Findings, options: Options) -> Result<bool> {
    let outcome = options.run(|world| {
        let (rank, node) = (world.rank(), world.node_of(world.rank())?);
        let leads = world.node_team()?.rank() == 0;
        let name = std::fs::read_to_string("/proc/sys/kernel/hostname")?;
        let mine = format!(
            "== Node {node}: {}, seen by rank {rank}\n{}\n",
            name.trim(),
            findings.text
        );
        let all = world.collect(if leads { mine.as_bytes() } else { &[] })?;
        let mut broken = [findings.broken * usize::from(leads)];
        world.all_reduce_in_place(Op::Sum, &mut broken)?;
        let routes = jobs::routes(world)?;
        findings = Findings {
            text: String::from_utf8_lossy(&all).into_owned(),
            broken: broken[0],
        };
        findings.section("== Routes of this job");
        routes.iter().for_each(|route| findings.fine(route));
        if rank == 0 {
            findings.conclude()
        } else {
            Ok(())
        }
    });
    if let Err(error) = outcome {
        findings.add(Verdict::Broken, error);
        findings.conclude()?;
    }
    Ok(findings.broken == 0)
}

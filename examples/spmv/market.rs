//! Reading Matrix Market files with `sprs`.
//!
//! `sprs` says only "bad file", panics on an index out of range, loops on a file that ends in its
//! header, and ignores surplus entries. So it is fed a line at a time, through a screen.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Split};
use std::path::Path;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use farspan::{Error, Result};
use sprs::io::{IoError, read_matrix_market_from_bufread};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// Indices count from 0.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Entry {
    pub row: usize,
    pub column: usize,
    pub value: f64,
}

#[derive(Default)]
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    /// With both triangles of a symmetric matrix. Entries at one place add up.
    pub entries: Vec<Entry>,
}

pub fn read(path: &Path) -> Result<Matrix> {
    read_screened(path)
        .map_err(|error| Error::other(format!("cannot read {}: {error}", path.display())))
}

fn read_screened(path: &Path) -> io::Result<Matrix> {
    let mut screen = Screen::open(path)?;
    let read = read_matrix_market_from_bufread(&mut BufReader::new(&mut screen));
    let triplets: sprs::TriMat<f64> = read.map_err(|error| match error {
        IoError::Io(error) => error,
        _ if screen.pattern => screen.fault("an entry of a pattern is a row and a column only"),
        _ => screen.fault("an entry is a row, a column and one number such as -1.5e3"),
    })?;
    if screen.advance()? {
        let promised = screen.promised;
        return Err(screen.fault(format!("the size line promises only {promised} entries")));
    }
    let entry = |(&value, (row, column))| Entry { row, column, value };
    Ok(Matrix {
        rows: triplets.rows(),
        columns: triplets.cols(),
        entries: triplets.triplet_iter().map(entry).collect(),
    })
}

/// The file as a matrix of reals without comments, each line checked for what `sprs` does not.
struct Screen {
    lines: Split<BufReader<File>>,
    number: usize,
    line: String,
    /// What `sprs` has yet to take.
    passed: Cursor<String>,
    pattern: bool,
    symmetry: String,
    shape: [usize; 2],
    promised: usize,
    seen: usize,
    /// Whether the first entry off the diagonal lies below it.
    lower: Option<bool>,
    last_report: Instant,
}

impl Screen {
    fn open(path: &Path) -> io::Result<Self> {
        let metadata = path.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut screen = Self {
            lines: BufReader::new(File::open(path)?).split(b'\n'),
            number: 0,
            line: String::new(),
            passed: Cursor::default(),
            pattern: false,
            symmetry: String::new(),
            shape: [0; 2],
            promised: 0,
            seen: 0,
            lower: None,
            last_report: Instant::now(),
        };
        screen.read_banner()?;
        screen.read_sizes(metadata.len())?;
        screen.passed = Cursor::new(format!(
            "%%MatrixMarket matrix coordinate real {}\n{}\n",
            screen.symmetry, screen.line
        ));
        Ok(screen)
    }

    fn fault(&self, cause: impl std::fmt::Display) -> io::Error {
        let start: String = self.line.chars().take(60).collect();
        io::Error::other(format!("line {} ({start:?}): {cause}", self.number))
    }

    /// Moves to the next line that is not blank, if there is one.
    fn advance_to_text(&mut self) -> io::Result<bool> {
        for line in &mut self.lines {
            self.number += 1;
            let line = line?;
            let line = String::from_utf8_lossy(&line);
            (line.trim_start_matches('\u{feff}').trim()).clone_into(&mut self.line);
            if !self.line.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The same, past comments too.
    fn advance(&mut self) -> io::Result<bool> {
        while self.advance_to_text()? {
            if !self.line.starts_with('%') {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn read_banner(&mut self) -> io::Result<()> {
        if !self.advance_to_text()? {
            return Err(io::Error::other("it is empty"));
        }
        let banner = self.line.to_lowercase();
        let cause = match banner.split_whitespace().collect::<Vec<_>>()[..] {
            [
                "%%matrixmarket",
                "matrix",
                "coordinate",
                field @ ("real" | "double" | "integer" | "pattern"),
                symmetry @ ("general" | "symmetric" | "skew-symmetric"),
            ] => {
                (self.pattern, self.symmetry) = (field == "pattern", symmetry.to_owned());
                return Ok(());
            }
            ["%%matrixmarket", "matrix", "array", ..] => {
                "the matrix is dense, but a sparse one, in coordinate form, is needed"
            }
            ["%%matrixmarket", "matrix", _, "complex", ..] => {
                "the matrix is complex, but a real, integer or pattern one is needed"
            }
            _ => {
                "a Matrix Market file is uncompressed ASCII or UTF-8 text, and starts with a line \
                 such as \"%%MatrixMarket matrix coordinate real general\""
            }
        };
        Err(self.fault(cause))
    }

    fn read_sizes(&mut self, file_bytes: u64) -> io::Result<()> {
        if !self.advance()? {
            return Err(io::Error::other("it is cut short: it has no size line"));
        }
        let numbers: Vec<_> = self.line.split_whitespace().map(str::parse).collect();
        let [Ok(rows), Ok(columns), Ok(entries)] = numbers[..] else {
            return Err(self.fault("the size line is the numbers of rows, columns and entries"));
        };
        if self.symmetry != "general" && rows != columns {
            return Err(self.fault(format!("a {} matrix is square", self.symmetry)));
        }
        // `sprs` reserves room for them all at once.
        if entries as u64 > file_bytes {
            return Err(self.fault(format!("the file is cut short at {file_bytes} bytes")));
        }
        (self.shape, self.promised) = ([rows, columns], entries);
        Ok(())
    }

    fn pass_entry(&mut self) -> io::Result<()> {
        if !self.advance()? {
            return Err(io::Error::other(format!(
                "it is cut short: the size line promises {} entries, but it has {}",
                self.promised, self.seen
            )));
        }
        let mut words = self.line.split_whitespace();
        let [Some(row), Some(column)] = self.shape.map(|count| {
            let index = words.next()?.parse::<usize>().ok();
            index.filter(|index| (1..=count).contains(index))
        }) else {
            let [rows, columns] = self.shape;
            return Err(self.fault(format!(
                "an entry starts with a row from 1 to {rows} and a column from 1 to {columns}"
            )));
        };
        if row == column && self.symmetry == "skew-symmetric" {
            return Err(self.fault("a skew-symmetric file has no entries on the diagonal"));
        }
        // Mirroring a file that has both triangles would double them.
        if row != column
            && self.symmetry != "general"
            && *self.lower.get_or_insert(row > column) != (row > column)
        {
            return Err(self.fault(format!(
                "a {} file has one triangle only; if it has both, its first line must say general",
                self.symmetry
            )));
        }
        let end = if self.pattern { " 1\n" } else { "\n" };
        self.passed = Cursor::new([&self.line, end].concat());
        self.seen += 1;
        self.show_progress();
        Ok(())
    }

    fn show_progress(&mut self) {
        if self.seen.is_multiple_of(4096) && self.last_report.elapsed() >= PROGRESS_INTERVAL {
            self.last_report = Instant::now();
            eprintln!("reading: {} of {} entries", self.seen, self.promised);
        }
    }
}

impl Read for Screen {
    /// Never goes past the end of a line, so that a fault is reported with its own.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.passed.fill_buf()?.is_empty() {
            self.pass_entry()?;
        }
        self.passed.read(buffer)
    }
}

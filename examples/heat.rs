//! Lets heat spread over a torus, with a nine-point stencil on ghost cells, and draws the result.
//!
//! ```text
//! cargo run --release --example heat [-- PICTURE.png [SIDE [STEPS]]]
//! ```
//!
//! Between steps a rank waits only for its neighbours. `FARSPAN_RANKS` sets the number of ranks.

use std::f64::consts::TAU;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use farspan::array::ndarray::{Array2, Ix2, s};
use farspan::array::{Distribution, GlobalArray, Local};
use farspan::{Error, Result, Team};

const USAGE: &str = "usage: heat [PICTURE.png [SIDE [STEPS]]] (by default heat.png 512 2000)";

/// What a cell takes from itself, from each of the four beside it, and from each at a corner.
const CENTRE: f64 = 1.0 - 4.0 * (EDGE + CORNER);
const EDGE: f64 = 1.0 / 6.0;
const CORNER: f64 = 1.0 / 24.0;

/// The hot discs at the start: row, column and radius, as fractions of the side.
const DISCS: [[f64; 3]; 3] = [[0.3, 0.25, 0.15], [0.6, 0.6, 0.1], [0.9, 0.88, 0.09]];

/// A larger field is sampled.
const MOST_PIXELS: usize = 1024;

type Field = GlobalArray<f64, Ix2>;

struct Arguments {
    picture: PathBuf,
    side: usize,
    steps: usize,
}

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    if words.iter().any(|word| word == "-h" || word == "--help") {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    }
    let outcome = parse(&words).and_then(|wanted| farspan::run(|world| simulate(world, &wanted)));
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    eprintln!("heat: {error}");
    ExitCode::FAILURE
}

fn parse(words: &[OsString]) -> Result<Arguments> {
    let count = |place: usize, name: &str, default: usize| {
        let Some(word) = words.get(place) else {
            return Ok(default);
        };
        let number = word.to_str().and_then(|text| text.parse().ok());
        let fault = || format!("{name} must be a whole number above 0, not {word:?}\n{USAGE}");
        (number.filter(|&number| number > 0)).ok_or_else(|| Error::other(fault()))
    };
    if words.len() > 3 {
        return Err(Error::other(USAGE));
    }
    Ok(Arguments {
        picture: words.first().map_or("heat.png".into(), PathBuf::from),
        side: count(1, "SIDE", 512)?,
        steps: count(2, "STEPS", 2000)?,
    })
}

fn simulate(world: &Team, arguments: &Arguments) -> Result<()> {
    let &Arguments { side, steps, .. } = arguments;
    let torus = Distribution::blocks().ghosts([1, 1]).periodic([true, true]);
    let new = || Field::distributed(world, [side, side], &torus);
    let (mut now, mut next) = (new()?, new()?);
    if world.rank() == 0 {
        println!(
            "{side} x {side} cells, {steps} steps, {} ranks",
            world.size()
        );
    }
    paint(&mut now, &|y, x| {
        let inside = |&[row, column, radius]: &[f64; 3]| (y - row).hypot(x - column) < radius;
        f64::from(DISCS.iter().any(inside))
    })?;
    let before = measure(&now, &mut next)?;

    let mut reported = Instant::now();
    now.with_local(|even| {
        next.with_local(|odd| {
            for step in 0..steps {
                match step % 2 {
                    0 => advance(even, odd)?,
                    _ => advance(odd, even)?,
                }
                if world.rank() == 0 && reported.elapsed() > Duration::from_secs(1) {
                    eprintln!("step {} of {steps}", step + 1);
                    reported = Instant::now();
                }
            }
            Ok(())
        })
    })?;
    if steps % 2 == 1 {
        std::mem::swap(&mut now, &mut next);
    }

    let after = measure(&now, &mut next)?;
    if world.rank() == 0 {
        check(arguments, before, after)?;
        let stride = side.div_ceil(MOST_PIXELS);
        let png = draw(&now.get(s![..;stride, ..;stride])?).map_err(Error::other)?;
        let path = arguments.picture.display();
        std::fs::write(&arguments.picture, png)
            .map_err(|error| Error::other(format!("cannot write {path}: {error}")))?;
        println!("wrote {path}");
    }
    Ok(())
}

fn advance(from: &mut Local<f64, Ix2>, to: &mut Local<f64, Ix2>) -> Result<()> {
    from.update_ghosts()?;
    let (from, mut to) = (from.padded(), to.view_mut());
    for (index, row) in to.rows_mut().into_iter().enumerate() {
        let row = row.into_slice().expect("rows are contiguous");
        let source = |shift| &from.row(index + shift).to_slice().unwrap()[..row.len() + 2];
        let (above, level, below) = (source(0), source(1), source(2));
        for (at, cell) in row.iter_mut().enumerate() {
            let edges = above[at + 1] + below[at + 1] + level[at] + level[at + 2];
            let corners = above[at] + above[at + 2] + below[at] + below[at + 2];
            *cell = CENTRE * level[at + 1] + EDGE * edges + CORNER * corners;
        }
    }
    Ok(())
}

/// Sets each cell to a function of its row and column, which run from 0 to 1.
fn paint(field: &mut Field, value: &dyn Fn(f64, f64) -> f64) -> Result<()> {
    let side = field.shape()[0] as f64;
    field.with_local(|local| {
        let share = local.share();
        let place = |axis, index| share.index(axis, index) as f64 / side;
        for ((row, column), cell) in local.view_mut().indexed_iter_mut() {
            *cell = value(place(0, row), place(1, column));
        }
        Ok(())
    })
}

/// The total heat, and the amplitude of the longest diagonal wave.
fn measure(field: &Field, scratch: &mut Field) -> Result<[f64; 2]> {
    scratch.fill(1.0)?;
    let heat = field.dot(scratch)?;
    paint(scratch, &|y, x| (TAU * (y + x)).cos())?;
    Ok([heat, field.dot(scratch)?])
}

/// The stencil keeps the heat, and shrinks each wave by a known factor in each step.
fn check(arguments: &Arguments, before: [f64; 2], after: [f64; 2]) -> Result<()> {
    let (cosine, steps) = ((TAU / arguments.side as f64).cos(), arguments.steps as f64);
    let decay = CENTRE + 4.0 * EDGE * cosine + 4.0 * CORNER * cosine * cosine;
    let expected = [before[0], before[1] * decay.powf(steps)];
    let rounding = 16.0 * (steps + 16.0) * f64::EPSILON * before[0];
    let report = format!(
        "the heat is {:.6} and the wave {:.6}; theory gives {:.6} and {:.6}",
        after[0], after[1], expected[0], expected[1]
    );
    if !(0..2).all(|at| (after[at] - expected[at]).abs() <= rounding) {
        return Err(Error::other(format!("the check failed: {report}")));
    }
    println!("check passed: {report}");
    Ok(())
}

/// A PNG that runs from black through red and yellow to white, at the hottest cell.
fn draw(cells: &Array2<f64>) -> Result<Vec<u8>, png::EncodingError> {
    let hottest = cells.fold(f64::MIN_POSITIVE, |most, &cell| most.max(cell));
    // The cast clamps to 0..=255.
    let colour =
        |cell: &f64| [0.0, 1.0, 2.0].map(|from| (255.0 * (3.0 * cell / hottest - from)) as u8);
    let pixels: Vec<u8> = cells.iter().flat_map(colour).collect();
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, cells.ncols() as u32, cells.nrows() as u32);
    encoder.set_color(png::ColorType::Rgb);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&pixels)?;
    writer.finish().map(|()| file)
}

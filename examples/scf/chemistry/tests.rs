//! Whole calculations on one process. Reference energies are from NWChem 7.0.2.

use super::shell_pair::ShellPair;
use super::two_electron::repulsion;
use super::{Basis, Matrix, Molecule, Solver, SolverError, Tasks, xyz};

fn molecule(atoms: &str) -> Molecule {
    let text = format!(
        "{}\n\n{}",
        atoms.split(';').count(),
        atoms.replace(';', "\n")
    );
    xyz::parse(&text).unwrap()
}

fn sum_of_tasks(tasks: &Tasks, density: &Matrix) -> Matrix {
    let mut sum = Matrix::zeros(density.order());
    // Whatever an earlier task left in the buffer must not matter.
    let mut fock = [f64::NAN; Tasks::MAX_PACKED_LEN];
    for task in (0..tasks.count()).map(|number| tasks.get(number)) {
        let mut cells = Vec::new();
        for tile in task.tiles() {
            assert_eq!(tile.packed.start, cells.len());
            for row in tile.rows {
                cells.extend(tile.columns.clone().map(|column| (row, column)));
            }
        }
        let packed: Vec<_> = cells.iter().map(|&(i, j)| density[i][j]).collect();
        task.compute(&packed, &mut fock);
        for ((i, j), value) in cells.into_iter().zip(fock) {
            sum[i][j] += value;
        }
    }
    sum
}

fn energy(molecule: &Molecule) -> Result<f64, SolverError> {
    let basis = Basis::sto_3g(molecule);
    let tasks = Tasks::new(&basis);
    let build = &mut |density: &Matrix| Ok(sum_of_tasks(&tasks, density));
    let solution = Solver::new(molecule, &basis, build)?.solve(1e-6, &mut |_| ())?;
    Ok(solution.energy)
}

fn assert_energy(molecule: &Molecule, expected: f64) {
    let energy = energy(molecule).unwrap();
    assert!(
        (energy - expected).abs() < 1e-6,
        "{energy} is not {expected} for {molecule:?}"
    );
}

#[test]
fn water() {
    assert_energy(&Molecule::water(), -74.963_023_129);
}

#[test]
fn benzene() {
    let benzene = xyz::parse(include_str!("../molecules/benzene.xyz")).unwrap();
    assert_energy(&benzene, -227.890_603_520);
}

#[test]
fn every_element_reaches_its_ground_state() {
    let borane = "B 0 0 0; H 1.19 0 0; H -0.595 1.0306 0; H -0.595 -1.0306 0";
    let methane = "C 0 0 0; H .63 .63 .63; H .63 -.63 -.63; H -.63 .63 -.63; H -.63 -.63 .63";
    let ammonia = "N 0 0 0.12; H 0 0.94 -0.27; H 0.81 -0.47 -0.27; H -0.81 -0.47 -0.27";
    for (atoms, expected) in [
        ("H 0 0 0; H 0 0 0.74", -1.116_759_310),
        ("He 0 0 0", -2.807_783_958),
        ("Li 0 0 0; H 0 0 1.595", -7.862_023_864),
        ("Be 0 0 0; H 0 0 1.33; H 0 0 -1.33", -15.560_098_387),
        (borane, -26.068_993_816),
        (methane, -39.726_639_910),
        (ammonia, -55.454_479_738),
        ("N 0 0 0; N 0 0 1.098", -107.495_975_009),
        ("C 0 0 0; O 0.5 0.6 0.81", -111.224_244_680),
        ("F 0 0 0; H 0 0 0.917", -98.570_779_979),
        ("Ne 0 0 0", -126.604_524_997),
        ("He 0 0 0; Ne 0 0 90", -129.412_308_954),
    ] {
        assert_energy(&molecule(atoms), expected);
    }
}

#[test]
fn screened_tasks_sum_to_the_plain_formula() {
    let basis = Basis::sto_3g(&molecule(
        "H 0.3 0.9 0.1; O 0 0 0; H 1 0.2 5.5; C 0.4 -0.7 1; He 0 30 0",
    ));
    let order = basis.functions();
    let density = Matrix::from_fn(order, |i, j| ((i * j + i + j) as f64).cos());
    let tasks = Tasks::new(&basis);
    assert!(tasks.count() < 15 * 16 / 2, "nothing was screened");
    let sum = sum_of_tasks(&tasks, &density);

    let shells: Vec<_> = basis.blocks.iter().flat_map(|b| &b.shells).collect();
    let pairs: Vec<_> = shells
        .iter()
        .flat_map(|a| shells.iter().map(|b| ShellPair::new(a, b)))
        .collect();
    let mut error = Matrix::from_fn(order, |i, j| sum[i][j] + sum[j][i]);
    for bra in &pairs {
        for ket in &pairs {
            for ((i, j), row) in bra.products().zip(repulsion(bra, ket)) {
                for ((k, l), integral) in ket.products().zip(row) {
                    error[i][j] -= integral * density[k][l];
                    error[i][k] += 0.5 * integral * density[j][l];
                }
            }
        }
    }
    assert!(error.norm() < 1e-10, "off by {}", error.norm());
}

//! The closed-shell CCSD equations. The indices `ijkl` are occupied orbitals, and `abcd` empty ones.

use farspan::Result;
use farspan::array::GlobalArray;
use farspan::array::ndarray::Ix4;

use crate::amplitudes::Amplitudes;
use crate::integrals::Integrals;

pub struct Equations {
    integrals: Integrals,
    /// `2 (ia|jb) - (ib|ja)` at `ijab`, which the singles leave unchanged.
    exchanged: GlobalArray<f64, Ix4>,
    /// The orbital energies that each excitation costs.
    gaps: Amplitudes,
}

impl Equations {
    /// Collective, as are all methods.
    pub fn new(mut integrals: Integrals, zeros: &Amplitudes) -> Result<Self> {
        integrals.transform(&zeros.singles)?;
        let (mut exchanged, mut gaps) = (zeros.doubles.zeros_like()?, zeros.zeros_like()?);
        exchanged.permute("iajb->ijab", 2.0, integrals.block("ovov")?, 0.0)?;
        exchanged.permute("ibja->ijab", -1.0, integrals.block("ovov")?, 1.0)?;
        let occupied = integrals.block("oo")?.diagonal()?.to_array()?;
        let empty = integrals.block("vv")?.diagonal()?.to_array()?;
        let gap = |i: usize, a: usize| empty[a] - occupied[i];
        gaps.singles.fill_with(|at| gap(at[0], at[1]))?;
        (gaps.doubles).fill_with(|at| gap(at[0], at[2]) + gap(at[1], at[3]))?;
        Ok(Self {
            integrals,
            exchanged,
            gaps,
        })
    }

    /// The correlation energy.
    pub fn energy(&self, Amplitudes { singles, doubles }: &Amplitudes) -> Result<f64> {
        let mut all = doubles.zeros_like()?;
        all.contract("ia,jb->ijab", 1.0, singles, singles, 0.0)?;
        all.add(1.0, doubles)?;
        all.dot(&self.exchanged)
    }

    /// What the amplitudes lack, as far as the orbital energies alone can tell.
    pub fn change(&mut self, amplitudes: &Amplitudes) -> Result<Amplitudes> {
        self.integrals.transform(&amplitudes.singles)?;
        let (t, mut u) = (&amplitudes.doubles, amplitudes.doubles.zeros_like()?);
        u.permute("ijba->ijab", -1.0, t, 0.0)?;
        u.add(2.0, t)?;
        let mut change = amplitudes.zeros_like()?;
        self.singles(&mut change, &u)?;
        self.doubles(&mut change, t, &u)?;
        change
            .singles
            .zip(&self.gaps.singles, |error, gap| -error / gap)?;
        change
            .doubles
            .zip(&self.gaps.doubles, |error, gap| -error / gap)?;
        Ok(change)
    }

    fn singles(&self, errors: &mut Amplitudes, u: &GlobalArray<f64, Ix4>) -> Result<()> {
        let (error, h) = (&mut errors.singles, |kinds| self.integrals.block(kinds));
        error.permute("ai->ia", 1.0, h("vo")?, 0.0)?;
        error.contract("ikac,kc->ia", 1.0, u, h("ov")?, 1.0)?;
        error.contract("kicd,adkc->ia", 1.0, u, h("vvov")?, 1.0)?;
        error.contract("klac,kilc->ia", -1.0, u, h("ooov")?, 1.0)
    }

    fn doubles(
        &self,
        errors: &mut Amplitudes,
        t: &GlobalArray<f64, Ix4>,
        u: &GlobalArray<f64, Ix4>,
    ) -> Result<()> {
        let (error, h) = (&mut errors.doubles, |kinds| self.integrals.block(kinds));
        let (team, [occupied, empty]) = (t.team(), self.integrals.sizes());

        // The ladders, between two particles and between two holes.
        error.permute("aibj->ijab", 1.0, h("vovo")?, 0.0)?;
        error.contract("ijcd,acbd->ijab", 1.0, t, h("vvvv")?, 1.0)?;
        let mut holes = GlobalArray::new(team, [occupied; 4])?;
        holes.permute("kilj->ijkl", 1.0, h("oooo")?, 0.0)?;
        holes.contract("ijcd,kcld->ijkl", 1.0, t, h("ovov")?, 1.0)?;
        error.contract("ijkl,klab->ijab", 1.0, &holes, t, 1.0)?;

        // The other terms count once more with the two electrons swapped. First come the rings.
        let (mut half, mut ring) = (t.zeros_like()?, t.zeros_like()?);
        ring.permute("kiac->ikac", 1.0, h("oovv")?, 0.0)?;
        ring.contract("liad,kdlc->ikac", -0.5, t, h("ovov")?, 1.0)?;
        half.contract("ikac,kjbc->ijab", -0.5, &ring, t, 0.0)?;
        half.contract("jkac,kibc->ijab", -1.0, &ring, t, 1.0)?;
        ring.permute("aikc->ikac", 2.0, h("voov")?, 0.0)?;
        ring.permute("acki->ikac", -1.0, h("vvoo")?, 1.0)?;
        ring.contract("ilad,lkdc->ikac", 0.5, u, &self.exchanged, 1.0)?;
        half.contract("ikac,jkbc->ijab", 0.5, &ring, u, 1.0)?;

        // The Fock matrix, with what the doubles add to it.
        let mut particle = GlobalArray::new(team, [empty; 2])?;
        particle.permute("bc->bc", 1.0, h("vv")?, 0.0)?;
        particle.contract("klbd,ldkc->bc", -1.0, u, h("ovov")?, 1.0)?;
        half.contract("ijac,bc->ijab", 1.0, t, &particle, 1.0)?;
        let mut hole = GlobalArray::new(team, [occupied; 2])?;
        hole.permute("kj->kj", 1.0, h("oo")?, 0.0)?;
        hole.contract("ljcd,kdlc->kj", 1.0, u, h("ovov")?, 1.0)?;
        half.contract("ikab,kj->ijab", -1.0, t, &hole, 1.0)?;

        error.add(1.0, &half)?;
        error.permute("jiba->ijab", 1.0, &half, 1.0)
    }
}

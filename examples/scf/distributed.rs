//! A square matrix whose rows are dealt out to the ranks in equal bands.

use std::ops::Range;

use farspan::{Layout, Result, Scope, Team, Window};

pub struct Distributed {
    window: Window<f64>,
    order: usize,
    band: usize,
}

impl Distributed {
    /// Collective. A matrix of zeros; the last ranks may own no rows.
    pub fn new(team: &Team, order: usize) -> Result<Self> {
        let band = order.div_ceil(team.size());
        let own_rows = band.min(order.saturating_sub(team.rank() * band));
        Ok(Self {
            window: team.allocate(own_rows * order)?,
            order,
            band,
        })
    }

    /// Collective.
    pub fn clear(&mut self, team: &Team) -> Result<()> {
        team.with_local(&mut self.window, |own| own.fill(0.0))
    }

    /// Each owner of a part of a patch, and where that part lies in its window.
    fn parts(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> impl Iterator<Item = Result<(usize, Layout)>> {
        (rows.start / self.band..rows.end.div_ceil(self.band)).map(move |owner| {
            let first = owner * self.band;
            let own = rows.start.max(first) - first..rows.end.min(first + self.band) - first;
            let offset = own.start * self.order + columns.start;
            Ok((
                owner,
                Layout::new(offset, [own.len(), columns.len()], [self.order as isize, 1])?,
            ))
        })
    }

    /// Starts one strided get for each owner of the patch.
    pub fn get<'a>(
        &self,
        scope: &Scope<'a>,
        rows: Range<usize>,
        columns: Range<usize>,
        mut into: &'a mut [f64],
    ) -> Result<()> {
        for part in self.parts(rows, columns) {
            let (owner, layout) = part?;
            let values = into
                .split_off_mut(..layout.len())
                .expect("a buffer as long as the patch");
            scope.get(self.window.at(owner, &layout)?, values)?;
        }
        Ok(())
    }

    /// Starts one strided accumulate for each owner of the patch.
    pub fn add<'a>(
        &self,
        scope: &Scope<'a>,
        rows: Range<usize>,
        columns: Range<usize>,
        mut from: &'a [f64],
    ) -> Result<()> {
        for part in self.parts(rows, columns) {
            let (owner, layout) = part?;
            let values = from
                .split_off(..layout.len())
                .expect("a buffer as long as the patch");
            scope.accumulate(self.window.at(owner, &layout)?, 1.0, values)?;
        }
        Ok(())
    }
}

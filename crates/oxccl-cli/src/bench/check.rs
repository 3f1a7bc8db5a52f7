//! Fills a call's buffers, and compares its output with what it must be.

use anyhow::Result;

use super::case::Piece;
use super::library::{Library, Wrong};
use super::processor::Processor;
use super::values::{PERIOD, Values};

/// About how many bytes go to or from a buffer at once.
const TILE_BYTES: usize = 512 << 10;

pub struct Check<'a> {
    pub processor: &'a Processor,
    pub library: &'a dyn Library,
    pub values: Values,
}

impl Check<'_> {
    /// Writes the input, and the complement of the right answer to the output, so that no element is right by chance.
    pub fn prepare(&self) -> Result<()> {
        self.members().try_for_each(|member| member.prepare_call())
    }

    pub fn verify(&self, wrong: &mut Wrong) -> Result<()> {
        self.members().try_for_each(|member| member.verify_call(wrong))?;
        self.library.verify(wrong)
    }

    /// Each call of a group has data of its own.
    fn members(&self) -> impl Iterator<Item = Self> {
        let values = |(index, case)| Values { case, salt: self.values.salt ^ index << 48 };
        (0u64..).zip(self.values.case.members()).map(values).map(|values| Self { values, ..*self })
    }

    fn prepare_call(&self) -> Result<()> {
        let case = &self.values.case;
        let [input, output] = case.addresses(self.library.buffers());
        for (start, pieces, flip) in [(output, case.outputs(), 0xff), (input, case.inputs(), 0)] {
            for piece in pieces {
                let tile = self.tile(&piece, flip);
                for (offset, len) in self.spans(&piece, &tile) {
                    // SAFETY: the library's buffers hold every piece, and no call is running.
                    unsafe { self.processor.write(start.add(offset), &tile[..len]) }?;
                }
            }
        }
        Ok(())
    }

    fn verify_call(&self, wrong: &mut Wrong) -> Result<()> {
        let case = &self.values.case;
        let ([_, output], size) = (case.addresses(self.library.buffers()), case.data_type.size());
        for piece in case.outputs() {
            let tile = self.tile(&piece, 0);
            let mut found = vec![0; tile.len()];
            for (offset, len) in self.spans(&piece, &tile) {
                // SAFETY: as in `prepare`.
                unsafe { self.processor.read(output.add(offset), &mut found[..len]) }?;
                if found[..len] != tile[..len] {
                    self.tally(offset / size, &found[..len], &tile, wrong);
                }
            }
        }
        Ok(())
    }

    fn tally(&self, first_index: usize, found: &[u8], expected: &[u8], wrong: &mut Wrong) {
        let (values, size) = (&self.values, self.values.case.data_type.size());
        for (index, (found, expected)) in (first_index..).zip(found.chunks(size).zip(expected.chunks(size))) {
            if found != expected && (self.library.is_exact() || !values.is_near_average(found, expected)) {
                wrong.count += 1;
                wrong.first.get_or_insert_with(|| {
                    format!("element {index} is {}, not {}", values.show(found), values.show(expected))
                });
            }
        }
    }

    /// A whole number of periods, with `flip`'s bits inverted in each byte.
    fn tile(&self, piece: &Piece, flip: u8) -> Vec<u8> {
        let period: Vec<u8> = self.values.period(piece).into_iter().map(|byte| byte ^ flip).collect();
        period.repeat(piece.count.div_ceil(PERIOD).min(TILE_BYTES / period.len().max(1)))
    }

    /// The offset and length, in bytes, of each tile of a piece.
    fn spans(&self, piece: &Piece, tile: &[u8]) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (size, step) = (self.values.case.data_type.size(), tile.len().max(1));
        let end = (piece.offset + piece.count) * size;
        (piece.offset * size..end).step_by(step).map(move |offset| (offset, step.min(end - offset)))
    }
}

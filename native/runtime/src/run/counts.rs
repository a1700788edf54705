//! The trips left in each counted loop that a run is inside.

use crate::{Error, Executable, Result};

#[derive(Default)]
pub(super) struct Counts(Vec<u64>);

impl Counts {
    /// `trips` is a u32 or a u64.
    pub fn start(&mut self, trips: &[u8], executable: &Executable) -> Result<()> {
        if self.0.len() == executable.program().steps.len() {
            return Err(Error::invalid("the program starts loops that it never ends"));
        }
        self.0.push(trips.iter().rfold(0, |count, &byte| count << 8 | u64::from(byte)));
        Ok(())
    }

    /// Whether the innermost loop has another trip. If not, it is over.
    #[inline]
    pub fn count_down(&mut self) -> bool {
        let goes_on = self.0.last_mut().filter(|count| **count > 0).map(|count| *count -= 1).is_some();
        if !goes_on {
            self.0.pop();
        }
        goes_on
    }
}

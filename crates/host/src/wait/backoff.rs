//! Exponential back-off for a gamble, such as a short spin, that pays only some of the time.

/// After each failure in a row, twice as many chances to try are skipped.
#[derive(Debug, Default)]
pub struct Backoff {
    failures: u32,
    to_skip: u32,
}

impl Backoff {
    const MOST_DOUBLINGS: u32 = 6;

    #[inline]
    pub fn should_try(&mut self) -> bool {
        let is_due = self.to_skip == 0;
        self.to_skip = self.to_skip.saturating_sub(1);
        is_due
    }

    #[inline]
    pub fn succeeded(&mut self) {
        self.failures = 0;
    }

    pub fn failed(&mut self) {
        self.to_skip = (1 << self.failures) - 1;
        self.failures = (self.failures + 1).min(Self::MOST_DOUBLINGS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tries_that_fail_grow_rare_but_never_stop() {
        let mut backoff = Backoff::default();
        let tries = (0..6400).filter(|_| backoff.should_try().then(|| backoff.failed()).is_some()).count();
        assert!((100..110).contains(&tries), "{tries}");
    }
}

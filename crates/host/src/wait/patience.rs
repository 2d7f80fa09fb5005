//! Deciding whether a short wait is worth it, from how the last ones ended.

/// After each wait in vain, twice as many chances to wait are passed up.
#[derive(Debug, Default)]
pub struct Patience {
    disappointments: u32,
    to_pass_up: u32,
}

impl Patience {
    const MOST_DOUBLINGS: u32 = 6;

    /// Whether to wait this time.
    #[inline]
    pub fn willing(&mut self) -> bool {
        let willing = self.to_pass_up == 0;
        self.to_pass_up = self.to_pass_up.saturating_sub(1);
        willing
    }

    #[inline]
    pub fn rewarded(&mut self) {
        self.disappointments = 0;
    }

    pub fn disappointed(&mut self) {
        self.to_pass_up = (1 << self.disappointments) - 1;
        self.disappointments = (self.disappointments + 1).min(Self::MOST_DOUBLINGS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_in_vain_grow_rare_but_never_stop() {
        let mut patience = Patience::default();
        let waits = (0..6400).filter(|_| patience.willing().then(|| patience.disappointed()).is_some()).count();
        assert!((100..110).contains(&waits), "{waits}");
    }
}

//! The one policy for waiting: spin for as long as a few wake-ups take, while that has lately paid off.
//!
//! After each spin in vain, none is tried for twice as long as before. So wrong guesses cost a
//! thousandth of the time in the end, however often the chance comes.

use std::time::{Duration, Instant};

/// About what it costs to wake a thread.
pub const WAKE_UP: Duration = Duration::from_micros(10);
/// How long a spin lasts while nothing happens.
pub const SPIN: Duration = WAKE_UP.saturating_mul(10);
const LONGEST_PAUSE: Duration = SPIN.saturating_mul(1024);

/// What a spinning thread has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Look {
    /// What it waits for.
    Found,
    /// Work, which may be a part of what it waits for.
    Busy,
    Nothing,
    /// A reason to stop.
    GiveUp,
}

#[derive(Debug, Default)]
pub struct Spin {
    pause: Duration,
    paused_until: Option<Instant>,
}

impl Spin {
    #[inline]
    pub fn is_worth_trying(&self, now: Instant) -> bool {
        self.paused_until.is_none_or(|end| now >= end)
    }

    #[inline]
    pub fn succeeded(&mut self) {
        *self = Self::default();
    }

    pub fn failed(&mut self, now: Instant) {
        self.paused_until = Some(now + self.pause);
        self.pause = (2 * self.pause).clamp(SPIN, LONGEST_PAUSE);
    }

    /// Looks again and again, unless spinning is paused. Work prolongs the spin by up to `extension`.
    #[inline]
    pub fn run(&mut self, now: impl Fn() -> Instant, extension: Duration, mut look: impl FnMut() -> Look) {
        let start = now();
        if !self.is_worth_trying(start) {
            return;
        }
        let mut end = start + SPIN;
        loop {
            match look() {
                Look::Found => return self.succeeded(),
                Look::Busy => end = now().min(start + extension) + SPIN,
                Look::Nothing => {}
                Look::GiveUp => end = start,
            }
            let now = now();
            if now >= end {
                return self.failed(now);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const STEP: Duration = Duration::from_micros(1);

    /// Spins on a clock that moves a step with each look, and returns how long that took.
    fn time(spin: &mut Spin, clock: &Cell<Instant>, extension: Duration, look: impl Fn(Duration) -> Look) -> Duration {
        let start = clock.get();
        let step = || {
            clock.update(|now| now + STEP);
            look(clock.get() - start)
        };
        spin.run(|| clock.get(), extension, step);
        clock.get() - start
    }

    #[test]
    fn spins_in_vain_take_a_small_share_of_the_time_and_one_success_ends_the_pause() {
        let (mut spin, clock) = (Spin::default(), Cell::new(Instant::now()));
        let (start, mut wasted) = (clock.get(), Duration::ZERO);
        while clock.get() - start < Duration::from_secs(2) {
            wasted += time(&mut spin, &clock, Duration::ZERO, |_| Look::Nothing);
            clock.update(|now| now + WAKE_UP);
        }
        assert!((25 * SPIN..35 * SPIN).contains(&wasted), "{wasted:?}");

        clock.update(|now| now + LONGEST_PAUSE);
        assert_eq!(time(&mut spin, &clock, Duration::ZERO, |_| Look::Found), STEP);
        assert_eq!(time(&mut spin, &clock, Duration::ZERO, |_| Look::Nothing), SPIN);
    }

    #[test]
    fn work_prolongs_a_spin_within_its_extension() {
        let (clock, extension) = (Cell::new(Instant::now()), 10 * SPIN);
        let lasts = |look: &dyn Fn(Duration) -> Look| time(&mut Spin::default(), &clock, extension, look);
        assert_eq!(lasts(&|_| Look::Busy), extension + SPIN);
        assert_eq!(lasts(&|age| if age <= 3 * SPIN { Look::Busy } else { Look::Nothing }), 4 * SPIN);
        assert_eq!(lasts(&|_| Look::GiveUp), STEP);
    }
}

//! Repeatable choices.

use std::hash::{DefaultHasher, Hash, Hasher};

pub struct Random {
    seed: u64,
    draws: u64,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self { seed, draws: 0 }
    }

    pub fn next(&mut self) -> u64 {
        self.draws += 1;
        let mut hasher = DefaultHasher::new();
        (self.seed, self.draws).hash(&mut hasher);
        hasher.finish()
    }

    pub fn below(&mut self, bound: u32) -> u32 {
        (self.next() % u64::from(bound)) as u32
    }

    pub fn percent(&mut self, chance: u32) -> bool {
        chance > 0 && self.below(100) < chance
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u32) as usize]
    }

    pub fn bytes(&mut self, length: u32) -> Vec<u8> {
        let step = self.next() | 1;
        let mut bytes = vec![0; length.next_multiple_of(8) as usize];
        for (word, index) in bytes.as_chunks_mut().0.iter_mut().zip(1u64..) {
            *word = step.wrapping_mul(index).to_le_bytes();
        }
        bytes.truncate(length as usize);
        bytes
    }
}

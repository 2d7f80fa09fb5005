//! A first-in, first-out ring for the data path. Unlike `VecDeque`'s, its push is always inlined,
//! so an element is built in place; copying one that was just written stalls the processor.

use std::collections::TryReserveError;

use nicless_host::memory::slots::{Block, Slots};

pub(crate) struct Fifo<T> {
    /// Grows into its reserved capacity during the first lap, so unused slots cost nothing.
    slots: Slots<T>,
    mask: usize,
    head: usize,
    len: usize,
}

impl<T: Copy> Fifo<T> {
    /// The owner must never push more than `capacity` at once.
    pub(crate) fn new(capacity: usize) -> Result<Self, TryReserveError> {
        let slots = Slots::new(capacity.next_power_of_two())?;
        Ok(Self { slots, mask: capacity.next_power_of_two() - 1, head: 0, len: 0 })
    }

    /// `capacity` must be enough for what it holds.
    pub(crate) fn resize(&mut self, capacity: usize) -> Result<(), TryReserveError> {
        Self::new(capacity).map(|new| self.move_into(new))
    }

    /// Takes over the storage of `empty`, which must be enough for what it holds.
    pub(crate) fn move_into(&mut self, empty: Self) {
        let mut old = std::mem::replace(self, empty);
        std::iter::from_fn(|| old.pop_front()).for_each(|element| self.push_back(element));
    }

    pub(crate) fn move_to(&mut self, block: &mut Block) {
        self.slots.move_to(block);
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub(crate) fn push_back(&mut self, element: T) {
        debug_assert!(self.len <= self.mask);
        match self.slots.get_mut((self.head + self.len) & self.mask) {
            Some(slot) => *slot = element,
            None => self.slots.push(element),
        }
        self.len += 1;
    }

    /// The same, but during the first lap it changes nothing and returns false.
    #[inline(always)]
    pub(crate) fn try_push_back(&mut self, element: T) -> bool {
        let Some(slot) = self.slots.get_mut((self.head + self.len) & self.mask) else { return false };
        *slot = element;
        self.len += 1;
        true
    }

    #[inline(always)]
    pub(crate) fn front(&self) -> Option<&T> {
        if self.is_empty() { None } else { self.slots.get(self.head) }
    }

    /// It must not be empty.
    pub(crate) fn back_mut(&mut self) -> &mut T {
        &mut self.slots[(self.head + self.len - 1) & self.mask]
    }

    #[inline(always)]
    pub(crate) fn pop_front(&mut self) -> Option<T> {
        let element = *self.front()?;
        (self.head, self.len) = ((self.head + 1) & self.mask, self.len - 1);
        Some(element)
    }

    /// The oldest elements, as far as they lie in one piece.
    #[inline(always)]
    pub(crate) fn front_run(&self) -> &[T] {
        &self.slots[self.head..self.slots.len().min(self.head + self.len)]
    }

    /// Removes elements that [`Self::front_run`] has shown.
    #[inline(always)]
    pub(crate) fn drop_front(&mut self, count: usize) {
        (self.head, self.len) = ((self.head + count) & self.mask, self.len - count);
    }

    /// Up to `most` free slots behind the newest element. There are none during the first lap.
    #[inline(always)]
    pub(crate) fn room_behind(&mut self, most: usize) -> &mut [T] {
        let (tail, used) = ((self.head + self.len) & self.mask, self.slots.len());
        self.slots.get_mut(tail..used.min(tail + most)).unwrap_or_default()
    }

    /// Adds the elements that were written to the start of [`Self::room_behind`].
    #[inline(always)]
    pub(crate) fn extend_back(&mut self, count: usize) {
        self.len += count;
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len).map(|place| &self.slots[(self.head + place) & self.mask])
    }

    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        for _ in 0..self.len {
            self.pop_front().filter(&mut keep).into_iter().for_each(|element| self.push_back(element));
        }
    }

    pub(crate) fn clear(&mut self) {
        (self.head, self.len) = (0, 0);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn it_agrees_with_a_deque_across_wraps_and_resizes() {
        let (mut fifo, mut model) = (Fifo::new(5).unwrap(), VecDeque::new());
        for step in 0..5000u32 {
            match step.wrapping_mul(0x9e37_79b9) >> 27 {
                0..18 if model.len() < 5 => {
                    fifo.push_back(step);
                    model.push_back(step);
                }
                26 => {
                    let room = fifo.room_behind(5 - model.len());
                    room.fill(step);
                    let count = room.len();
                    fifo.extend_back(count);
                    model.extend(std::iter::repeat_n(step, count));
                }
                27 => {
                    let run = fifo.front_run().to_vec();
                    assert_eq!(run.is_empty(), model.is_empty());
                    assert!(model.drain(..run.len()).eq(run.iter().copied()));
                    fifo.drop_front(run.len());
                }
                28 => fifo.resize(5 + step as usize % 20).unwrap(),
                29 => {
                    fifo.retain(|element| element % 2 == 0);
                    model.retain(|element| element % 2 == 0);
                }
                30 => {
                    fifo.clear();
                    model.clear();
                }
                _ => assert_eq!(fifo.pop_front(), model.pop_front()),
            }
            assert_eq!((fifo.len(), fifo.front()), (model.len(), model.front()));
        }
    }
}

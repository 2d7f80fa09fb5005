//! Values by a number that we choose, found with one mask and no hashing.

/// The low bits of a number are its place. A number whose place is taken is never given out, so no
/// two share one, and doubling the table cannot make them.
pub struct Places<T> {
    places: Vec<Option<(u32, T)>>,
    live: usize,
}

impl<T> Default for Places<T> {
    fn default() -> Self {
        Self { places: Vec::new(), live: 0 }
    }
}

impl<T> Places<T> {
    #[inline]
    fn place(&self, number: u32) -> usize {
        number as usize & self.places.len().wrapping_sub(1)
    }

    /// How many places there are: a power of two, or 0. It never falls.
    pub fn capacity(&self) -> usize {
        self.places.len()
    }

    /// Gives `value` the first of the proposed numbers whose place is free. At least half are.
    pub fn insert(&mut self, value: T, mut propose: impl FnMut() -> u32) -> u32 {
        self.live += 1;
        if 2 * self.live > self.places.len() {
            let larger = std::iter::repeat_with(|| None).take((2 * self.live).next_power_of_two()).collect();
            for entry in std::mem::replace(&mut self.places, larger).into_iter().flatten() {
                let place = self.place(entry.0);
                self.places[place] = Some(entry);
            }
        }
        loop {
            let number = propose();
            let place = self.place(number);
            if self.places[place].is_none() {
                self.places[place] = Some((number, value));
                return number;
            }
        }
    }

    /// What has the place of `number`, whether under that number or another.
    #[inline]
    pub fn at_place_of(&self, number: u32) -> Option<&T> {
        self.places.get(self.place(number))?.as_ref().map(|entry| &entry.1)
    }

    #[inline]
    pub fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        let place = self.place(number);
        self.places.get_mut(place)?.as_mut().filter(|entry| entry.0 == number).map(|entry| &mut entry.1)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.places.iter_mut().flatten().map(|entry| &mut entry.1)
    }

    pub fn remove(&mut self, number: u32) -> Option<T> {
        let place = self.place(number);
        let (_, value) = self.places.get_mut(place)?.take_if(|entry| entry.0 == number)?;
        self.live -= 1;
        Some(value)
    }
}

/// A random number of 24 bits, other than 0 and all ones, which programs use for "none".
pub(crate) fn random_24(environment: &dyn crate::Environment) -> u32 {
    1 + environment.random() as u32 % 0x00ff_fffe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_keep_their_numbers_as_the_table_doubles() {
        let mut places = Places::default();
        assert_eq!(places.get_mut(7), None);
        let numbers: Vec<_> = (0..1000).map(|value| places.insert(value, || random_24(&crate::Machine))).collect();
        for (value, number) in numbers.into_iter().enumerate() {
            assert_eq!(places.remove(number ^ 1 << 23), None);
            assert_eq!((places.remove(number), places.at_place_of(number)), (Some(value), None));
        }
    }
}

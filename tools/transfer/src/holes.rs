//! Finding a file's holes, and checking that they still read as zeros.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::listing::Content;
use crate::platform::next_data;

/// Whether `file` reads as zeros wherever `content` has a hole. No piece covers those.
pub fn holes_are_zero(file: &File, content: &Content<'_>) -> io::Result<bool> {
    let mut buffer = Vec::new();
    for mut hole in content.holes() {
        while let Some(data) = next_data(file, hole.clone()) {
            buffer.resize((data.end - data.start).min(1 << 18) as usize, 0);
            let read = file.read_at(&mut buffer, data.start)?;
            if buffer[..read].iter().fold(0, |any, byte| any | byte) != 0 {
                return Ok(false);
            }
            hole.start = if read == 0 { hole.end } else { data.start + read as u64 };
        }
    }
    Ok(true)
}

/// The runs of data. Beyond `most` of them, the smallest holes count as data.
pub fn extents(file: &File, size: u64, most: usize) -> Vec<Range<u64>> {
    let (mut extents, mut least_hole) = (Vec::<Range<u64>>::new(), 1);
    while let Some(data) = next_data(file, extents.last().map_or(0, |last| last.end)..size) {
        extents.push(data);
        while extents.len() > most {
            least_hole *= 2;
            extents.dedup_by(|next, last| {
                let is_near = next.start - last.end < least_hole;
                last.end = if is_near { next.end } else { last.end };
                is_near
            });
        }
    }
    extents
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_with_too_many_extents_loses_its_smallest_holes() {
        const UNIT: u64 = 2 << 20;
        let file = tempfile::tempfile().unwrap();
        let starts = [0, 2, 40, 42, 100].map(|start| start * UNIT);
        starts.iter().for_each(|&start| file.write_all_at(b"data", start).unwrap());
        let size = 100 * UNIT + 4;
        assert_eq!(extents(&file, size, 5).iter().map(|extent| extent.start).collect::<Vec<_>>(), starts);
        let merged = extents(&file, size, 3);
        assert_eq!(merged.iter().map(|extent| extent.start / UNIT).collect::<Vec<_>>(), [0, 40, 100]);
        assert!(starts.iter().all(|start| merged.iter().any(|extent| extent.contains(start))));
    }
}

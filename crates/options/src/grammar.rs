//! How values are written: the same in every option, and in the parts of one. Space around a value never counts.

use std::time::Duration;

/// No time that anyone means takes more characters, and `humantime` panics on one of 2^64 seconds, which does.
const LONGEST_DURATION: usize = 24;

/// A name from a fixed set, as it is compared: in lower case, and with `-` for `_`.
pub fn word(text: &str) -> String {
    text.trim().to_ascii_lowercase().replace('_', "-")
}

pub fn switch(text: &str) -> Result<bool, &'static str> {
    match word(text).as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("1 or 0, true or false, yes or no, on or off"),
    }
}

/// The entries of a list with commas, without the empty ones.
pub fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// A time with its unit, such as `5 ms`, `500µs`, `1.5s` or `1min 30s`.
pub fn duration(text: &str) -> Option<Duration> {
    // The micro sign, and the Greek letter in both cases.
    let text = text.trim().replace(['\u{b5}', '\u{3bc}', '\u{39c}'], "u").to_ascii_lowercase();
    // Scripts print a computed time as `1e-05s` or `0.30000000000000004s`, which `humantime` refuses.
    let in_unit = |(unit, per_second)| Some(text.strip_suffix(unit)?.trim_end().parse::<f64>().ok()? / per_second);
    if let Some(seconds) = [("us", 1e6), ("ms", 1e3), ("s", 1.0)].into_iter().find_map(in_unit) {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    let whole_part = if text.starts_with('.') { "0" } else { "" };
    (text.len() <= LONGEST_DURATION).then(|| humantime::parse_duration(&format!("{whole_part}{text}")).ok())?
}

/// A [`duration`], or a bare number of seconds, for a flag whose name gives the unit.
pub fn seconds(text: &str) -> Option<Duration> {
    text.trim().parse().map_or_else(|_| duration(text), |seconds| Duration::try_from_secs_f64(seconds).ok())
}

/// `a, b or c`.
pub(crate) fn one_of(words: &[impl AsRef<str>]) -> String {
    let words: Vec<_> = words.iter().map(AsRef::as_ref).collect();
    match words.split_last() {
        Some((last, others @ [_, ..])) => format!("{} or {last}", others.join(", ")),
        _ => words.concat(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_however_it_is_spelt() {
        for text in
            ["500us", "500 US", "500\u{b5}s", "500\u{a0}\u{3bc}s", "500\u{39c}S", " 0.5 ms\r", ".5ms", "0.0005s"]
        {
            assert_eq!(duration(text), Some(Duration::from_micros(500)), "{text:?}");
        }
        for text in ["5e-04s", "0.5000000000000001ms", "500.us"] {
            assert_eq!(duration(text), Some(Duration::from_micros(500)), "{text:?}");
        }
        assert_eq!(duration("1Min 30s"), Some(Duration::from_secs(90)));
        assert_eq!([" 1.5\r", "1500 ms"].map(seconds), [Some(Duration::from_millis(1500)); 2]);
    }

    #[test]
    fn what_is_no_time_is_refused() {
        for text in ["", "5", "ms", "-1s", "1,5s", "1e99s", "nans", "infs", "5 parsecs", "18446744073709551615s1000ms"]
        {
            assert_eq!(duration(text), None, "{text:?}");
        }
        assert_eq!(["nan", "-1", "inf"].map(seconds), [None; 3]);
    }
}

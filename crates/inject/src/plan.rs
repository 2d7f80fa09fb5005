//! The text of `--fault`.

use std::str::FromStr;
use std::time::Duration;

use nicless_host::report::log::printable;
use nicless_options::grammar;

use crate::calls::{ERRORS, VERBS};

const FORMS: &str = "a list, with commas, of drop=1%, duplicate=1%, reorder=1%, corrupt=1%, delay=5ms, delay=5ms@1%, \
    port-down=2s+500ms, fatal=2s, fail=ibv_reg_mr:3, fail=ibv_reg_mr:3:EINVAL and seed=1";
const MOST_FAULTS: usize = 64;
const LONGEST_DELAY: Duration = Duration::from_secs(60);
const LONGEST_TIME: Duration = Duration::from_secs(24 * 3600);

/// A probability, in 2^-32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Chance(pub(crate) u64);

impl Chance {
    const CERTAIN: Self = Self(1 << 32);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Harm {
    Drop,
    Duplicate,
    Reorder,
    Corrupt,
    Delay(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Packet(Harm, Chance),
    Outage { after: Duration, lasting: Option<Duration> },
    Fatal { after: Duration },
    Call { verb: &'static str, nth: u64, errno: i32 },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Each with the words that asked for it.
    pub(crate) faults: Vec<(String, Fault)>,
    pub(crate) seed: u64,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.faults.is_empty()
    }

    /// The first fault that needs a transport with packets of its own.
    pub fn needs_packets(&self) -> Option<&str> {
        self.faults.iter().find(|(_, fault)| matches!(fault, Fault::Packet(..))).map(|(words, _)| words.as_str())
    }

    fn add(&mut self, words: &str) -> Result<(), String> {
        let (name, value) = words.split_once('=').ok_or("has no value")?;
        let (name, value) = (grammar::word(name), value.trim());
        let fault = match name.as_str() {
            "seed" => return value.parse().map(|seed| self.seed = seed).map_err(|_| "needs a whole number".into()),
            "drop" => Fault::Packet(Harm::Drop, chance(value)?),
            "duplicate" => Fault::Packet(Harm::Duplicate, chance(value)?),
            "reorder" => Fault::Packet(Harm::Reorder, chance(value)?),
            "corrupt" => Fault::Packet(Harm::Corrupt, chance(value)?),
            "delay" => {
                let (span, share) = value.split_once('@').unwrap_or((value, "100%"));
                Fault::Packet(Harm::Delay(time(span, LONGEST_DELAY)?), chance(share)?)
            }
            "port-down" => {
                let (after, lasting) = value.split_once('+').map_or((value, None), |(a, b)| (a, Some(b)));
                let lasting = lasting.map(|span| time(span, LONGEST_TIME)).transpose()?;
                Fault::Outage { after: time(after, LONGEST_TIME)?, lasting }
            }
            "fatal" => Fault::Fatal { after: time(value, LONGEST_TIME)? },
            "fail" => call(value)?,
            _ => return Err("is no fault".into()),
        };
        if self.faults.len() == MOST_FAULTS {
            return Err(format!("is one more than the {MOST_FAULTS} faults that a list may have"));
        }
        self.faults.push((words.into(), fault));
        Ok(())
    }
}

/// An error says what is expected.
impl FromStr for Plan {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut plan = Self::default();
        for words in grammar::items(text) {
            plan.add(words).map_err(|flaw| format!("{FORMS}; but \"{}\" {flaw}", printable(words.as_bytes())))?;
        }
        Ok(plan)
    }
}

fn chance(text: &str) -> Result<Chance, &'static str> {
    match text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok()) {
        Some(percent) if (0.0..=100.0).contains(&percent) => {
            Ok(Chance((percent / 100.0 * Chance::CERTAIN.0 as f64) as u64))
        }
        _ => Err("needs a share from 0% to 100%, with its percent sign"),
    }
}

fn time(text: &str, longest: Duration) -> Result<Duration, String> {
    grammar::duration(text)
        .filter(|&span| span <= longest)
        .ok_or_else(|| format!("needs a time with its unit, such as 5ms or 1.5s, of at most {}s", longest.as_secs()))
}

fn call(text: &str) -> Result<Fault, String> {
    let mut fields = text.splitn(3, ':').map(str::trim);
    let name = fields.next().unwrap_or_default();
    let Some(&(verb, usual_errno)) = VERBS.iter().find(|verb| verb.0.eq_ignore_ascii_case(name)) else {
        return Err(format!("names none of {}", VERBS.iter().map(|verb| verb.0).collect::<Vec<_>>().join(", ")));
    };
    let nth = fields.next().and_then(|nth| nth.parse().ok()).filter(|&nth| nth > 0);
    let nth = nth.ok_or("needs the number of the call, counting from 1")?;
    let errno = match fields.next() {
        None => usual_errno,
        Some(name) => match ERRORS.iter().find(|error| error.0.eq_ignore_ascii_case(name)) {
            Some(error) => error.1,
            None => return Err(format!("ends in none of {}", ERRORS.map(|error| error.0).join(", "))),
        },
    };
    Ok(Fault::Call { verb, nth, errno })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read() {
        let plan: Plan =
            " Drop = 50% ,delay=1.5 MS @ 100 %,Port_Down=2s + 500µs,fatal=1s,fail=IBV_REG_MR:3:eio,seed=7,\r"
                .parse()
                .unwrap();
        let faults: Vec<_> = plan.faults.iter().map(|fault| fault.1).collect();
        let expected = [
            Fault::Packet(Harm::Drop, Chance(1 << 31)),
            Fault::Packet(Harm::Delay(Duration::from_micros(1500)), Chance::CERTAIN),
            Fault::Outage { after: Duration::from_secs(2), lasting: Some(Duration::from_micros(500)) },
            Fault::Fatal { after: Duration::from_secs(1) },
            Fault::Call { verb: "ibv_reg_mr", nth: 3, errno: libc::EIO },
        ];
        assert_eq!((&faults[..], plan.seed), (&expected[..], 7));
    }

    #[test]
    fn a_mistake_is_named_beside_the_valid_forms() {
        let mistakes = "dorp=1% drop drop=5 drop=101% drop=nan% drop=-1% delay=5 delay=-1s delay=1e99s seed=x port-down=1s+ fatal=soon \
            fail=ibv_reg_mr fail=ibv_reg_mr:0 fail=malloc:1 fail=ibv_reg_mr:1:EWHAT";
        for mistake in mistakes.split_whitespace() {
            let error = format!("seed=1,{mistake}").parse::<Plan>().unwrap_err();
            assert!(error.starts_with(FORMS) && error.contains(&format!("\"{mistake}\"")), "{error}");
        }
    }
}

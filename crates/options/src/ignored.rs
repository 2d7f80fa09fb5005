//! Options that would do nothing. Each draws a warning, since one script may serve several transports. Only
//! those on which a test's verdict relies are refused.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::chosen::{BadOption, Entry, Options, Reader, variable};
use crate::grammar::{items, one_of};
use crate::table::{Key, LogLevel, OPTIONS, OptionSpec, Syntax, Transport};

/// Lists the variables that `nicless run` or `nicless env` has warned of, so that no process of the job does again.
pub const EXPLAINED_VARIABLE: &str = "NICLESS_EXPLAINED";

/// Prints a warning, where nothing speaks against blocking on standard error.
pub fn to_stderr(warning: &str) {
    let _ = std::io::stderr().write_all(format!("nicless: warning[bad-option]: {warning}\n").as_bytes());
}

/// An option that is set, and does not apply.
struct Misfit {
    key: Key,
    is_refused: bool,
    message: String,
}

impl Options {
    /// Refuses a flag or a call that does not apply, where going on without it would give a false verdict.
    pub fn check(&self) -> Result<(), BadOption> {
        let refused = self.misfits().find(|misfit| misfit.is_refused);
        refused.map_or(Ok(()), |misfit| Err(BadOption::DoesNotApply(misfit.message)))
    }

    /// Gives `say` a line for each other option that does not apply, and for each variable that is misspelt, unless
    /// this process or its launcher has said so before. Returns the variables' names.
    pub fn warn(&self, say: impl Fn(&str)) -> Vec<String> {
        static WAS_NAMED: [AtomicBool; OPTIONS.len()] = [const { AtomicBool::new(false) }; OPTIONS.len()];
        static WERE_SPELT: AtomicBool = AtomicBool::new(false);
        if self.parse::<LogLevel>(Key::Log).is_ok_and(|level| level < LogLevel::Warn) {
            return Vec::new();
        }
        let is_new = |misfit: &Misfit| !WAS_NAMED[misfit.key as usize].swap(true, Ordering::Relaxed);
        let misfits = self.misfits().filter(|misfit| !misfit.is_refused).filter(is_new);
        let mut warnings: Vec<_> = misfits.map(|misfit| (misfit.key.spec().variable.into(), misfit.message)).collect();
        if !WERE_SPELT.swap(true, Ordering::Relaxed) {
            warnings.extend(std::env::vars_os().filter_map(|(name, _)| misspelling(name.to_str()?)));
        }
        let explained = variable(EXPLAINED_VARIABLE).unwrap_or_default();
        warnings.retain(|(name, _)| items(&explained).all(|done| done != name));
        warnings.into_iter().inspect(|(_, warning)| say(warning)).map(|(name, _)| name).collect()
    }

    fn misfits(&self) -> impl Iterator<Item = Misfit> {
        // A program that asks for `system` may be running under `nicless run`, whose variables are for its library.
        let has_variables = self.transport() != Transport::System || !self.is_given(Key::Transport);
        let asks_for_something = move |entry: &&Entry| {
            let is_off = matches!(entry.key.spec().syntax, Syntax::Switch) && entry.text == "0";
            !entry.text.is_empty() && !is_off && (has_variables || !entry.is_variable)
        };
        self.entries.iter().filter(asks_for_something).filter_map(|entry| self.misfit(entry))
    }

    fn misfit(&self, entry: &Entry) -> Option<Misfit> {
        let (key, obstacle) = (entry.key, self.obstacle(entry.key)?);
        let is_refused = !entry.is_variable && key.spec().scope.is_relied_on;

        let (name, other) = (self.name_of(key), self.name_of(obstacle));
        let (reason, cure) = if obstacle == Key::Transport {
            let is_offered =
                |transport: &&Transport| self.reader != Reader::Library || **transport != Transport::System;
            let fitting: Vec<_> = key.spec().scope.transports.iter().filter(is_offered).collect();
            (format!("to the transport {}", self.transport()), format!("choose {} with {other}", one_of(&fitting)))
        } else {
            (format!("with {other}"), format!("do without {other}"))
        };
        let verdict = if is_refused { "does not apply" } else { "is ignored, since it does not apply" };
        let removal = if entry.is_variable { "unset" } else { "leave out" };
        let or_else = if self.reader == Reader::Builder && !key.spec().scope.is_relied_on {
            ". A program that gives several transports the same options calls .skip_inapplicable()"
        } else {
            ""
        };
        let message = format!("{name} {verdict} {reason}; {cure}, or {removal} {name}{or_else}");
        Some(Misfit { key, is_refused, message })
    }

    /// The option as the user has set it, or would.
    fn name_of(&self, key: Key) -> String {
        let OptionSpec { flag, variable, .. } = key.spec();
        match self.reader {
            _ if self.entry(key).is_some_and(|entry| entry.is_variable) => (*variable).into(),
            Reader::Builder if self.is_given(key) => format!(".{}()", flag.replace('-', "_")),
            Reader::Builder => format!(".{}() or {variable}", flag.replace('-', "_")),
            _ if self.is_given(key) => format!("--{flag}"),
            _ => format!("--{flag} or {variable}"),
        }
    }
}

/// The name and a warning, if the variable is nearly one of ours. Others are the user's own.
fn misspelling(name: &str) -> Option<(String, String)> {
    let capitals = name.to_ascii_uppercase();
    let distances = OPTIONS.iter().map(|option| (strsim::osa_distance(&capitals, option.variable), option));
    let (distance, meant) = distances.min_by_key(|(distance, _)| *distance)?;
    // Short names are near each other by chance.
    let is_near = distance <= if meant.flag.len() > 4 { 2 } else { 1 };
    (is_near && name != meant.variable).then(|| {
        let (shown, meant) = (name.escape_debug(), meant.variable);
        let all = OPTIONS.iter().map(|option| option.variable).collect::<Vec<_>>().join(", ");
        (name.into(), format!("{shown} is ignored; did you mean {meant}? The variables are {all}"))
    })
}

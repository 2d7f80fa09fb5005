//! The options' grammar, for the flags that clap parses itself.

use std::ffi::OsStr;

use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};
use clap::{Arg, Command, ValueEnum};
use nicless_options::grammar;

/// Makes a parser take its words in any letter case, and with space around them.
#[derive(Clone)]
pub struct Word<P>(pub P);

pub fn one_of<E: ValueEnum + Send + Sync + 'static>() -> Word<EnumValueParser<E>> {
    Word(EnumValueParser::new())
}

impl<P: TypedValueParser> TypedValueParser for Word<P> {
    type Value = P::Value;

    fn parse_ref(&self, command: &Command, flag: Option<&Arg>, value: &OsStr) -> Result<P::Value, clap::Error> {
        self.0.parse_ref(command, flag, grammar::word(&value.to_string_lossy()).as_ref())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}

//! Short texts: the options, as the library reads them from its variables, and answers to `nicless stat`.

use nicless_devices::Settings;
use nicless_devices::stat::Snapshot;
use nicless_options::{OPTIONS, OptionSpec};

/// The first byte picks the option, and the rest is its value.
pub fn run(input: &[u8]) {
    if let Err(complaint) = String::from_utf8_lossy(input).parse::<Snapshot>() {
        crate::expect_plain(&complaint);
    }
    let Some((&option, value)) = input.split_first() else { return };
    let variable = OPTIONS[usize::from(option) % OPTIONS.len()].variable;
    let value = String::from_utf8_lossy(value);
    if let Err(bad) = Settings::from_lookup(|name| (name == variable).then(|| value.to_string())) {
        crate::expect_plain(&bad.to_string());
        assert!(bad.to_string().contains(variable), "{bad}");
    }
}

/// Each word of an option's help is a candidate for its value.
pub fn seeds() -> Vec<Vec<u8>> {
    let faults =
        "drop=1%,duplicate=0.5%,reorder=1%,corrupt=1%,delay=2ms@1%,port-down=2s+100ms,fail=ibv_reg_mr:3:EINVAL,seed=7";
    let values = |(index, option): (usize, &OptionSpec)| {
        let words = option.help.split(' ').map(|word| word.trim_matches([',', ':', ';', '`'])).chain([faults, "1"]);
        let seeds = words.map(move |word| [&[index as u8], word.as_bytes()].concat());
        seeds.collect::<Vec<_>>()
    };
    let answer = format!("{}\nqp RC RTS - number=7 sends=1\n", Snapshot::default());
    OPTIONS.iter().enumerate().flat_map(values).chain([answer.into_bytes()]).collect()
}

//! Each target on its seeds, on seeded changes to them, and on every input that once broke it.

use std::path::Path;

use nicless_fuzz::TARGETS;
use nicless_sim::Random;

const MUTANTS: u64 = 500;

#[test]
fn no_input_breaks_a_target() {
    for target in TARGETS {
        let seeds = (target.seeds)();
        assert!(!seeds.is_empty(), "{} has no seeds", target.name);
        println!("{}: seeds", target.name);
        seeds.iter().for_each(|seed| target.run(seed));

        let findings = Path::new(env!("CARGO_MANIFEST_DIR")).join("findings").join(target.name);
        for file in findings.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()) {
            println!("{}", file.display());
            target.run(&std::fs::read(file).unwrap());
        }

        println!("{}: mutants", target.name);
        for mut random in (0..MUTANTS).map(Random::new) {
            let mut input = seeds[random.below(seeds.len() as u32) as usize].clone();
            for _ in 0..=random.below(4) {
                let at = random.below(input.len() as u32) as usize;
                input[at] ^= 1 << random.below(8);
            }
            target.run(&input);
        }
    }
}

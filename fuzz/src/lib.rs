/// Makes this program the target of its own name, which first writes its seeds to its corpus.
#[macro_export]
macro_rules! target {
    () => {
        static TARGET: std::sync::LazyLock<towline::model::fuzz::Target> =
            std::sync::LazyLock::new(|| $crate::seed(env!("CARGO_BIN_NAME")));

        libfuzzer_sys::fuzz_target!(init: std::sync::LazyLock::force(&TARGET), |input: &[u8]| TARGET.1(input));
    };
}

pub fn seed(name: &str) -> towline::model::fuzz::Target {
    let target = towline::model::fuzz::TARGETS.into_iter().find(|target| target.0 == name).unwrap();
    let corpus = format!("{}/corpus/{name}", env!("CARGO_MANIFEST_DIR"));
    std::fs::create_dir_all(&corpus).unwrap();
    for (index, seed) in target.2().into_iter().enumerate() {
        std::fs::write(format!("{corpus}/seed-{index}"), seed).unwrap();
    }
    target
}

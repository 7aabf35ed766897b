//! Another static library in Rust, with a standard library of its own.

#[unsafe(no_mangle)]
extern "C" fn catches_its_panic() -> i32 {
    std::panic::set_hook(Box::new(|_| ()));
    std::panic::catch_unwind(|| panic!()).is_err().into()
}

//! Checks hand-written declarations against a library's own header, by compiling assertions about it.

use std::fmt::Write;
use std::process::Command;

/// Two types agree if they have one size. Two pointers to numbers or pointers must agree in those too.
const PRELUDE: &str = "
#include <cstddef>
#include <cstdint>
#include <type_traits>
using i8 = int8_t; using u8 = uint8_t; using i32 = int32_t; using u32 = uint32_t;
using u64 = uint64_t; using usize = size_t; using isize = ptrdiff_t; using c_void = void;
template <class T> using ptr = T *;
using RawHandle = void *;
template <class A, class B> constexpr bool agree() {
  using a = std::remove_pointer_t<A>; using b = std::remove_pointer_t<B>;
  if constexpr (std::is_void_v<A> || std::is_void_v<B>) return std::is_void_v<A> == std::is_void_v<B>;
  else if constexpr (std::is_scalar_v<a> && std::is_scalar_v<b> && std::is_pointer_v<A> && std::is_pointer_v<B>)
    return sizeof(a) == sizeof(b);
  else return sizeof(A) == sizeof(B);
}
template <class R, class... A> struct ours {
  template <class S, class... B, std::enable_if_t<sizeof...(A) == sizeof...(B), int> = 0>
  static constexpr bool agrees(S (*)(B...)) { return agree<R, S>() && (agree<A, B>() && ...); }
};
";

pub(crate) struct HeaderCheck(String);

/// The C++ spelling of a type from `type_name`. A struct keeps only its own name.
fn in_cpp(rust: &str) -> String {
    match rust.strip_prefix("*mut ").or_else(|| rust.strip_prefix("*const ")) {
        Some(target) => format!("ptr<{}>", in_cpp(target)),
        None => rust.rsplit("::").next().unwrap().into(),
    }
}

impl HeaderCheck {
    /// `source` includes the header.
    pub(crate) fn new(source: &str) -> Self {
        Self(format!("{source}\n{PRELUDE}"))
    }

    /// Declares a struct of ours that the signatures name.
    pub(crate) fn declare<T>(&mut self) {
        let name = in_cpp(std::any::type_name::<T>());
        writeln!(self.0, "struct {name} {{ char bytes[{}]; }};", size_of::<T>()).unwrap();
    }

    pub(crate) fn equal(&mut self, expression: &str, value: impl TryInto<i128>) {
        let value = value.try_into().ok().unwrap();
        writeln!(self.0, "static_assert(({expression}) == {value}ull);").unwrap();
    }

    /// `signature` is the name of a function pointer's type.
    pub(crate) fn function(&mut self, expression: &str, signature: &str) {
        let (_, signature) = signature.split_once("fn(").unwrap();
        let (parameters, result) = signature.split_once(')').unwrap();
        let result = result.strip_prefix(" -> ").unwrap_or("void");
        let types = [result].into_iter().chain(parameters.split(", ").filter(|it| !it.is_empty()));
        let types = types.map(in_cpp).collect::<Vec<_>>().join(", ");
        writeln!(self.0, "static_assert(ours<{types}>::agrees({expression}));").unwrap();
    }

    /// The compiler finds the header through `CPATH`.
    pub(crate) fn compile(self) {
        let file = tempfile::Builder::new().suffix(".cc").tempfile().unwrap();
        std::fs::write(&file, self.0).unwrap();
        let mut compiler = Command::new("c++");
        let said = compiler.args(["-std=c++17", "-w", "-fsyntax-only"]).arg(file.path()).output();
        let said = said.unwrap();
        assert!(said.status.success(), "{}", String::from_utf8_lossy(&said.stderr));
    }
}

#[test]
#[should_panic = "static assertion"]
fn an_output_of_the_wrong_width_is_found() {
    let mut check = HeaderCheck::new("int count(long *);");
    check.function("&count", std::any::type_name::<fn(*mut i32) -> i32>());
    check.compile();
}

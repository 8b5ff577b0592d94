//! What is known of a kernel's parameters. The CPU back end compiles nothing, so it counts them in
//! the source text, and gives up wherever the preprocessor could change the count.

use std::collections::BTreeMap;

use super::headers::{self, Libc};
use super::{Program, cache};

pub(crate) enum Signature {
    /// The size of each parameter, from the driver or the code object.
    Sizes(Vec<usize>),
    Count(usize),
}

impl Signature {
    pub(super) fn count(&self) -> usize {
        match self {
            Self::Sizes(sizes) => sizes.len(),
            Self::Count(count) => *count,
        }
    }

    pub(super) fn size(&self, index: usize) -> Option<usize> {
        match self {
            Self::Sizes(sizes) => Some(sizes[index]),
            Self::Count(_) => None,
        }
    }
}

/// The number of parameters of each kernel that has a twin, where the source leaves no doubt.
pub(super) fn parameter_counts(program: &Program) -> BTreeMap<String, usize> {
    // A file could define any word as a macro.
    let options = Vec::from_iter(program.options.iter().map(String::as_str));
    let headers = headers::with_stand_ins(program, Libc::StandIns);
    let is_given = |name: &str| headers.contains_key(name);
    let defines_macros = options
        .iter()
        .any(|it| it.contains("-D") || it.contains("-define"));
    if defines_macros || cache::can_read_files(program.texts(), &options, &is_given) {
        return BTreeMap::new();
    }

    let defines = (program.defines.iter()).map(|(name, body)| format!("#define {name} {body}"));
    let text = Vec::from_iter(defines.chain(program.texts().map(without_comments))).join("\n");
    let source = Source::new(&text);
    let count = |name: &String| Some((name.clone(), source.parameter_count(name)?));
    program.twins.keys().filter_map(count).collect()
}

/// The tokens of a program, with each directive outside a macro's definition left as one `#`.
struct Source<'a> {
    tokens: Vec<&'a str>,
    /// Each definition's name, and the tokens after it.
    macros: Vec<(&'a str, Vec<&'a str>)>,
}

impl<'a> Source<'a> {
    fn new(text: &'a str) -> Self {
        let (mut tokens, mut macros) = (Vec::new(), Vec::new());
        for line in text.lines() {
            match &tokens_of(line)[..] {
                ["#", "define", name, body @ ..] => macros.push((*name, body.to_vec())),
                ["#", ..] => tokens.push("#"),
                code => tokens.extend(code),
            }
        }
        Self { tokens, macros }
    }

    /// `None` unless every declaration of the kernel has the same, certain count.
    fn parameter_count(&self, expression: &str) -> Option<usize> {
        // `scale` in `&ops::scale<float>`.
        let name = *tokens_of(expression.split('<').next()?).last()?;
        let declarations = (0..self.tokens.len()).filter_map(|at| {
            let (before, after) = self.tokens.split_at(at);
            let parameters = after.strip_prefix(&[name, "("])?;
            self.is_kernel(before).then(|| self.count(parameters))
        });
        let counts: Vec<usize> = declarations.collect::<Option<_>>()?;
        let first = *counts.first()?;
        counts.iter().all(|it| *it == first).then_some(first)
    }

    /// Whether the declaration that `before` ends in has `__global__`, itself or in a macro.
    fn is_kernel(&self, before: &[&str]) -> bool {
        let is_global = |word: &str| {
            word == "__global__" || self.bodies(word).any(|it| it.contains(&"__global__"))
        };
        let declaration = before.iter().rev();
        (declaration.take_while(|token| !matches!(**token, ";" | "{" | "}")))
            .any(|token| is_global(token))
    }

    /// Counts the parameters from just after the opening parenthesis.
    fn count(&self, parameters: &[&str]) -> Option<usize> {
        if matches!(parameters, [")", ..] | ["void", ")", ..]) {
            return Some(0);
        }
        let (mut count, mut closers) = (1, Vec::new());
        for &token in parameters {
            match token {
                ")" if closers.is_empty() => return Some(count),
                "," if closers.is_empty() => count += 1,
                "(" => closers.push(")"),
                "[" => closers.push("]"),
                "<" => closers.push(">"),
                ")" | "]" | ">" => _ = closers.pop().filter(|closer| *closer == token)?,
                // A directive, a parameter pack or a default value.
                "#" | "." | "=" => return None,
                _ if self.can_change_count(token) => return None,
                _ => {}
            }
        }
        None
    }

    /// Whether `word` is a macro for anything but a plain type or number.
    fn can_change_count(&self, word: &str) -> bool {
        let is_plain = |token: &&str| {
            (token.starts_with(is_word_part) || *token == "*") && self.bodies(token).count() == 0
        };
        (self.bodies(word)).any(|body| matches!(body, [] | ["void"]) || !body.iter().all(is_plain))
    }

    fn bodies(&self, word: &str) -> impl Iterator<Item = &[&'a str]> {
        let definitions = self.macros.iter().filter(move |(name, _)| *name == word);
        definitions.map(|(_, body)| &body[..])
    }
}

fn is_word_part(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// Words, and each other character by itself.
fn tokens_of(line: &str) -> Vec<&str> {
    let (mut tokens, mut rest) = (Vec::new(), line.trim_start());
    while let Some(first) = rest.chars().next() {
        let word = rest.find(|c| !is_word_part(c)).unwrap_or(rest.len());
        let (token, after) = rest.split_at(word.max(first.len_utf8()));
        tokens.push(token);
        rest = after.trim_start();
    }
    tokens
}

/// Joins continued lines, and puts a space for each comment and string.
fn without_comments(text: &str) -> String {
    let text = text.replace("\\\r\n", "").replace("\\\n", "");
    let (mut code, mut rest) = (String::new(), &*text);
    while let Some(first) = rest.chars().next() {
        let skipped = if rest.starts_with("//") {
            Some(rest.find('\n').unwrap_or(rest.len()))
        } else if let Some(comment) = rest.strip_prefix("/*") {
            comment.find("*/").map(|end| end + "/**/".len())
        } else {
            rest.strip_prefix('"').and_then(string_length)
        };
        code.push(if skipped.is_some() { ' ' } else { first });
        rest = &rest[skipped.unwrap_or(first.len_utf8())..];
    }
    code
}

/// The length of a string with both its quotes, given the text after the first.
fn string_length(text: &str) -> Option<usize> {
    let mut is_escaped = false;
    let end = text.lines().next()?.find(|c| {
        let is_end = c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        is_end
    });
    Some(end? + 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(program: impl Into<Program>, name: &str) -> Option<usize> {
        parameter_counts(&program.into().cpu(name, |_| {})).remove(name)
    }

    #[test]
    fn plain_declarations_are_counted() {
        for (source, expected) in [
            ("__global__ void f() {}", 0),
            ("__global__ void f(void);", 0),
            (
                "extern \"C\" __global__ void __launch_bounds__(64, 2)\nf(int a, float* f) {}",
                2,
            ),
            (
                "__global__ void f(Pair<int, Box<int>> a, void (*b)(int, int), int c[2]) {}",
                3,
            ),
            (
                "__global__ void f(int a /* , int b */, // c, d\n int e) {}",
                2,
            ),
            (
                "// __global__ void f(int a);\n__global__ void f(int a, int b) {}",
                2,
            ),
            ("char* s = \"/*\\\"\";\n__global__ void f(int é) {} /**/", 1),
            (
                "#define KERNEL \\\n __global__ void\n#define T float\nKERNEL f(T a) {}",
                1,
            ),
            (
                "#include <stdint.h>\n__global__ void f(uint8_t a) { g::f(1, 2); }",
                1,
            ),
        ] {
            assert_eq!(count(source, "f"), Some(expected), "{source}");
        }
        let template = "namespace ops { template <class T, int N> __global__ void f(T* a) {} }";
        let program = Program::new("#include \"f.h\"").header("f.h", template);
        assert_eq!(count(program, "&ops::f<a::B, 2>"), Some(1));
    }

    #[test]
    fn a_doubtful_count_is_not_given() {
        for source in [
            "",
            "__global__ void f(int a",
            "__device__ void f(int a) {}",
            "__global__ void f(int a\n#if B\n, int b\n#endif\n) {}",
            "#if B\n__global__ void f(int a) {}\n#else\n__global__ void f() {}\n#endif",
            "#define MORE , int b\n__global__ void f(int a MORE) {}",
            "#define BOTH int a, int b\n#define ALL BOTH\n__global__ void f(ALL) {}",
            "#define NONE\n__global__ void f(NONE) {}",
            "#define MAKE(name) __global__ void name(int a) {}\nMAKE(f)",
            "#include \"unseen.h\"\n__global__ void f(int a MORE) {}",
            "template <class... T> __global__ void f(T... all) {}",
            "__global__ void f(int a[1 < 2], int b[2 > 1]) {}",
        ] {
            assert_eq!(count(source, "f"), None, "{source}");
        }
        let program = Program::new("__global__ void f(int a MORE) {}");
        assert_eq!(count(program.clone().define("MORE", ", int b"), "f"), None);
        assert_eq!(count(program.option("-DMORE=,int b"), "f"), None);
    }
}

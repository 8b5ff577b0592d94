//! Gives Jinja2's meaning to the few operations for which minijinja has no hook.
//!
//! A template is compiled to instructions for a stack machine. Each instruction that differs
//! becomes a jump to a *detour* past the end of the program, which calls a filter and jumps back.
//! This interface is outside minijinja's semver promise, so `Cargo.toml` pins its version.

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions};
use minijinja::{AutoEscape, Environment, Value};

use super::{Result, as_list_if_lazy, failure, filters, namespace, percent};

const NAME: &str = "template";
/// Tells the machine to look a filter or a test up by its name.
const UNCACHED: u8 = u8::MAX;

// No template can spell the names of these filters.
const FORMAT: &str = "<format>";
const ASSIGN: &str = "<assign>";
const LOOP_ITEMS: &str = "<loop>";
const CHECK_SLICE: &str = "<slice>";
const AS_LIST: &str = "<list>";
const EMPTY_CYCLE: &str = "<cycle>";

pub(super) fn add_to(environment: &mut Environment) {
    environment.add_filter(FORMAT, percent::format);
    environment.add_filter(ASSIGN, namespace::assign);
    environment.add_filter(LOOP_ITEMS, loop_items);
    environment.add_filter(CHECK_SLICE, check_slice);
    environment.add_filter(AS_LIST, as_list_if_lazy);
    environment.add_filter(EMPTY_CYCLE, |_: Value| -> Result<()> {
        Err(failure("`cycle` needs at least one value"))
    });
}

pub(super) fn run<'a>(
    environment: &'a Environment<'a>,
    source: &'a str,
    variables: Value,
) -> Result<String> {
    let mut compiler = CodeGenerator::new(NAME, source);
    compiler.compile_stmt(&machinery::parse(
        source,
        NAME,
        environment.syntax().clone(),
    )?);
    let (mut program, mut blocks) = compiler.finish();
    add_detours(&mut program);
    blocks.values_mut().for_each(add_detours);

    let mut text = String::new();
    let mut output = machinery::make_string_output(&mut text);
    machinery::eval(
        environment,
        &program,
        variables,
        &blocks,
        &mut output,
        AutoEscape::None,
    )?;
    drop(output);
    Ok(text)
}

fn add_detours(program: &mut Instructions) {
    // A program ends when it jumps past its last instruction.
    let end = program.add(Instruction::Jump(u32::MAX));
    let mut start = end + 1;
    for address in 0..end {
        let line = program.get_line(address).unwrap_or(0) as u16;
        let next = address + 1;
        let Some(instruction) = program.get_mut(address) else {
            break;
        };
        let Some(steps) = detour(instruction, start, next) else {
            continue;
        };
        *instruction = Instruction::Jump(start);
        for step in steps.into_iter().chain([Instruction::Jump(next)]) {
            start = program.add_with_line(step, line) + 1;
        }
    }
}

/// What runs from address `start` in place of `original`, before the program goes on at `next`.
fn detour<'a>(original: &Instruction<'a>, start: u32, next: u32) -> Option<Vec<Instruction<'a>>> {
    use Instruction::*;
    let filter = |name, operands| ApplyFilter(name, Some(operands), UNCACHED);
    Some(match original {
        // `left % right` formats if `left` is a string.
        Rem => {
            let test_left = [Swap, DupTop, PerformTest("string", Some(1), UNCACHED)];
            let of_string = [Swap, filter(FORMAT, 2), Jump(next)];
            let of_number = start + (test_left.len() + 1 + of_string.len()) as u32;
            [
                &test_left[..],
                &[JumpIfFalse(of_number)],
                &of_string,
                &[Swap, Rem],
            ]
            .concat()
        }
        SetAttr(name) => vec![LoadConst(Value::from(*name)), filter(ASSIGN, 3), DiscardTop],
        PushLoop(flags) => vec![filter(LOOP_ITEMS, 1), PushLoop(*flags)],
        Slice => vec![
            filter(CHECK_SLICE, 4),
            UnpackList(4),
            Slice,
            filter(AS_LIST, 1),
        ],
        // minijinja 3.1.0 divides by zero in `loop.cycle()`. The one operand is `loop`.
        CallMethod("cycle", Some(1)) => vec![filter(EMPTY_CYCLE, 1)],
        _ => return None,
    })
}

/// A string becomes a list, without which `loop.last` and `loop.length` are unknown.
fn loop_items(items: Value) -> Result<Value> {
    match items.as_str() {
        Some(text) => Ok(text.chars().collect()),
        None => filters::refuse_none(items),
    }
}

/// Gives its operands back in the order in which `UnpackList` restores them.
fn check_slice(items: Value, start: Value, stop: Value, step: Value) -> Result<Vec<Value>> {
    if items.is_none() || items.is_undefined() {
        return Err(failure(format!("{} cannot be sliced", items.kind())));
    }
    Ok(vec![step, stop, start, items])
}

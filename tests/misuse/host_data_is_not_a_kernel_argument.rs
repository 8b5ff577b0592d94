use hipgraph::Arg;

fn misuse(tokens: Vec<u32>) {
    let _: &dyn Arg = &tokens;
}

fn main() {}

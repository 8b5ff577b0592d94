use hipgraph::{Buffer, Foreign, Stream};

fn in_a_break(stream: &Stream, buffer: Buffer<u32>) {
    let _ = stream.eager(|stream| stream.fill(&buffer, 0));
}

fn in_a_foreign_call(workspace: Vec<u8>) -> Foreign {
    Foreign::new("library", |_| Ok(assert!(workspace.is_empty())))
}

fn main() {}

//! However long a chain of index maps is, each of its kernels stays small.

use pleach_fusion::{Fusion, lower, rewrite};
use pleach_graph::{DType, Graph, Op, Value, shape};

type Link = for<'g> fn(Value<'g>) -> Value<'g>;

#[test]
fn no_chain_of_index_maps_grows_exponentially() {
    let links: [Link; 6] = [
        |x| (x + 1).reshape([2, 3, 2, 5, 7]).permute(&[3, 0, 4, 2, 1]).reshape([420]),
        |x| x.reshape([21, 20]).pad(1, 1, 0, 0).slice(1, 0, 20).reshape([420]),
        |x| x.graph().concat(&[x, -x], 0).strided_slice(0, 0, 420, 2),
        |x| x.windows(0, 3, 1, 1).reshape([1254]).strided_slice(0, 1, 420, 2),
        |x| x.reshape([210, 2]).sum(1).reshape([210]).pad(0, 105, 105, 0),
        |x| x.gather(0, x),
    ];
    for (nth, link) in links.into_iter().enumerate() {
        let graph = Graph::new();
        graph.output("y", (0..100).fold(graph.input("x", DType::I32, shape![420]), |x, _| link(x)));
        let dag = rewrite(&graph.finish().unwrap(), Fusion::On).unwrap().dag;
        let regions = dag.nodes().filter(|(_, node)| matches!(node.op, Op::Branch(_)));
        let sizes = regions.map(|(_, node)| {
            let (kernel, mut terms) = (lower(node.op.body().unwrap()).unwrap().kernel, 0);
            kernel.visit_indices(&mut |index| terms += index.terms().len());
            terms + kernel.body.len()
        });
        let largest = sizes.max().unwrap();
        assert!(largest < 20_000, "chain {nth} has a kernel of {largest} terms and instructions");
    }
}

// Comes before every program. HIPGRAPH_OVERLAP is 1 only for code launched with overlap.
//
// hipgraph_release() lets the next kernel start. hipgraph_wait() returns once the kernel ahead
// has ended and its writes are visible.
#if HIPGRAPH_OVERLAP
#define hipgraph_release() asm volatile("griddepcontrol.launch_dependents;" ::: "memory")
#define hipgraph_wait() asm volatile("griddepcontrol.wait;" ::: "memory")
#else
#define hipgraph_release() ((void)0)
#define hipgraph_wait() ((void)0)
#endif

"""The native frames of a crash or a timeout."""

SOURCE = """
    #include <cstdlib>
    #include <unistd.h>
    namespace ops {
    template <typename T> static T load(volatile T *from) { return *from; }
    static void spin(volatile int *flag) { while (!*flag) {} }
    static int recurse(int depth) { volatile char room[256] = {}; return recurse(depth + 1) + room[0]; }
    }
    extern "C" int crash() { return ops::load<int>(nullptr) + 1; }
    extern "C" void hang() { int flag = 0; ops::spin(&flag); }
    extern "C" void free_twice() { void *block = malloc(2000); malloc(9); free(block); free(block); }
    extern "C" int overflow() { return ops::recurse(0); }
"""
STUCK_IN_THE_LOADER = """
    #include <unistd.h>
    __attribute__((constructor)) static void stay() { write(77, "x", 1); pause(); }
"""


def build(project, name, source, *flags):
    project.write(f"{name}.cpp", source)
    run = project.run("c++", "-shared", "-fPIC", "-w", *flags, "-o", f"{name}.so", f"{name}.cpp")
    assert run.status == 0, run.output


def test_frames_are_demangled_and_stand_above_pythons(project):
    build(project, "ops", SOURCE, "-g")
    build(project, "stripped", SOURCE, "-s")
    project.tests("""
        ops, stripped = ctypes.CDLL("./ops.so"), ctypes.CDLL("./stripped.so")
        def test_crash(): ops.crash()
        def test_stripped(): stripped.crash()
        def test_abort(): ops.free_twice()
        def test_overflow(): ops.overflow()
        def test_on_a_thread(): threading.Thread(target=ops.crash).start(); hang()
        @pytest.mark.rig(timeout=1)
        def test_waiting_for_a_thread(): threading.Thread(target=ops.hang, daemon=True).start(); hang()
        @pytest.mark.rig(timeout=1)
        def test_asleep(): hang()
    """)
    run = project.rig("-j2")
    said = {name: run.failure(name)["details"] for name in run.tests}
    native, _, pythons = said["test_crash"].partition("Current thread")
    assert native.partition("(most recent call first):\n")[2].split("\n")[:3] == [
        f"  int ops::load<int>(int volatile*) at {project.path}/ops.cpp:4 (ops.so)",
        f"  crash at {project.path}/ops.cpp:8 (ops.so)",
        "",
    ]
    assert "in test_crash" in pythons
    assert "stripped.so+0x" in said["test_stripped"]
    assert "  crash (stripped.so)" in said["test_stripped"]
    assert all(words in said["test_abort"] for words in ("SIGABRT", "free_twice at"))
    assert "ops::recurse(int)" in said["test_overflow"]
    assert "ops::load<int>" in said["test_on_a_thread"]
    assert "another thread that was running:\n  ops::spin(" in said["test_waiting_for_a_thread"]
    assert "ative" not in said["test_asleep"].partition("reproduce:")[0].partition("File")[0]


def test_a_lock_that_the_unwinder_needs_costs_only_the_native_frames(project):
    build(project, "ops", SOURCE, "-g")
    build(project, "stuck", STUCK_IN_THE_LOADER)
    project.tests("""
        def test_it():
            crash, load = ctypes.CDLL("./ops.so").crash, ctypes.CDLL(None).dlopen
            reading, writing = os.pipe()
            os.dup2(writing, 77)
            threading.Thread(target=load, args=(b"./stuck.so", 2)).start()
            os.read(reading, 1)
            crash()
    """)
    failure = project.rig().failure("test_it")
    assert ("SIGSEGV" in failure["message"], "in test_it" in failure["details"]) == (True, True)

"""Mix three tasks of very different sizes, cap their passes, and watch how many each has made."""

import toy_data

import wdsray

sizes = {"translate": 4000, "summarise": 1000, "answer": 200}
tasks = {
    name: wdsray.read(toy_data.texts(name, size)).shuffle().decode() for name, size in sizes.items()
}

# Each pass has a new order. A task drops out at its cap, and the epoch ends with the last one.
mixed = wdsray.mix(
    tasks,
    weights={"translate": 2, "summarise": 1, "answer": 1},
    max_passes={"translate": 1, "summarise": 1.5, "answer": 4},
)

with mixed.batch(50).loader(format="numpy") as loader:
    print("step  passes (samples in this batch)")
    for step, batch in enumerate(loader, 1):
        if step % 20 == 0 or step == len(loader):
            cells = [
                f"{name} {passes:.2f} ({batch['__source__'].count(name):2})"
                for name, passes in loader.info.passes.items()
            ]
            print(f"{step:4}", *cells, sep="  ")

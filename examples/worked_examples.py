"""Print each step of the backward pass on examples small enough to follow by hand. See docs/derivation.md."""

import numpy as np

from attngrad import reference


def show(rule, value):
    print(f"\n{rule}\n{np.array2string(np.asarray(value) + 0.0, precision=4, suppress_small=True)}")


def softmax():
    print("===== Softmax =====")
    z, dp = np.array([np.log(2), 0, 0]), np.array([1.0, 1, 0])
    p = reference.softmax(z)
    show("z", z)
    show("p = softmax(z)", p)
    show("J = diag(p) - pᵀp, whose rows sum to 0", reference.softmax_jacobian(p))
    show("dp", dp)
    show("dz = dp J, the long way", dp @ reference.softmax_jacobian(p))
    show("dz = p ⊙ (dp - dp·p), the short way", reference.softmax_backward(p, dp))
    show("J at z = [10, 0, 0]: a saturated softmax", reference.softmax_jacobian(reference.softmax([10, 0, 0])))


def one_head(title, Q, K, V, dO):
    print(f"\n===== {title} =====")
    steps = reference.attention_forward(Q, K, V)
    back = reference.attention_backward(dO, steps)
    root = f"{len(Q[0]) ** 0.5:g}"
    for name, value in ("Q", Q), ("K", K), ("V", V):
        show(name, value)
    show(f"S = Q Kᵀ / {root}", steps.S)
    show("A = softmax(S)", steps.A)
    show("O = A V", steps.O)
    show("dO", dO)
    show("dV = Aᵀ dO", back.dV)
    show("dA = dO Vᵀ", back.dA)
    show("row term = dA·A", back.row_term)
    show("which equals dO·O", (dO * steps.O).sum(axis=-1))
    show("dS = A ⊙ (dA - row term)", back.dS)
    show(f"dQ = dS K / {root}", back.dQ)
    show(f"dK = dSᵀ Q / {root}", back.dK)


def multi_head():
    print("\n===== Two heads: 2 sequences of 4 tokens, width 8 =====")
    rng = np.random.RandomState(42)
    X = 0.5 * rng.randn(2, 4, 8)
    Wq, Wk, Wv, Wo = (0.1 * rng.randn(8, 8) for _ in range(4))
    G = rng.randn(2, 4, 8)
    steps = reference.multi_head_forward(X, Wq, Wk, Wv, Wo, heads=2)
    back = reference.multi_head_backward(G, steps)
    print(f"\nloss = sum(out ⊙ G) = {np.sum(steps.out * G):.12f}, so dout = G\n\n{'':36}{'shape':16}L2 norm")
    for rule, value in {
        "dWo = concatᵀ dout": back.dWo,
        "dconcat = dout Woᵀ": back.dconcat,
        "dQ, for each head as above": back.heads.dQ,
        "dK": back.heads.dK,
        "dV": back.heads.dV,
        "dWq = Xᵀ merge(dQ)": back.dWq,
        "dWk = Xᵀ merge(dK)": back.dWk,
        "dWv = Xᵀ merge(dV)": back.dWv,
        "merge(dQ) Wqᵀ": back.dX_via_Q,
        "merge(dK) Wkᵀ": back.dX_via_K,
        "merge(dV) Wvᵀ": back.dX_via_V,
        "dX = the sum of those three paths": back.dX,
    }.items():
        print(f"{rule:36}{value.shape!s:16}{np.linalg.norm(value):.4f}")


softmax()
one_head(
    "One head",
    Q=[[1, 1, 0, 0], [0, 0, 1, 1]],
    K=[[1, -1, 0, 0], [0, 0, 1, -1]],
    V=[[2, 0], [1, 1]],
    dO=[[1, 0], [0, 2]],
)
one_head(
    "Two queries and three keys, where a missing transpose shows",
    Q=[[np.log(2)], [0]],
    K=[[1], [0], [0]],
    V=[[1], [1], [0]],
    dO=[[1], [3]],
)
multi_head()

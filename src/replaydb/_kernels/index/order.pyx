"""Rows in order of priority, highest first, and of equal ones the higher id first.

It is a B+ tree whose nodes count their rows, so a change or a look-up by position takes logarithmic time.
"""

cimport cython
from libc.stdlib cimport free, malloc
from libc.string cimport memmove

cdef enum:
    MAX_DEPTH = 24


cdef inline bint precedes(Key a, Key b) noexcept:
    return a.priority > b.priority or (a.priority == b.priority and a.id > b.id)


cdef inline int first_after(const Node* node, int low, Key key) noexcept:
    cdef int middle, high = node.count
    while low < high:
        middle = (low + high) >> 1
        if precedes(key, node.keys[middle]):
            high = middle
        else:
            low = middle + 1
    return low


cdef Node* new_node(bint is_leaf) except NULL:
    cdef Node* node = <Node*>malloc(sizeof(Node) - is_leaf * WIDTH * (sizeof(int64_t) + sizeof(Node*)))
    if node == NULL:
        raise MemoryError
    node.count = 0
    return node


cdef void free_node(Node* node, int level) noexcept:
    cdef int k
    for k in range(node.count if level else 0):
        free_node(node.children[k], level - 1)
    free(node)


cdef inline void move(Node* target, int to, const Node* source, int start, int count, bint is_leaf) noexcept:
    memmove(&target.keys[0] + to, &source.keys[0] + start, count * sizeof(Key))
    if not is_leaf:
        memmove(&target.sizes[0] + to, &source.sizes[0] + start, count * sizeof(int64_t))
        memmove(&target.children[0] + to, &source.children[0] + start, count * sizeof(Node*))


cdef int split(Node* parent, int k, bint is_leaf) except -1:
    """Halves a full child."""
    cdef Node* left = parent.children[k]
    cdef Node* right = new_node(is_leaf)
    cdef int64_t moved = 0
    cdef int i
    left.count = right.count = WIDTH // 2
    move(right, 0, left, left.count, right.count, is_leaf)
    for i in range(right.count):
        moved += 1 if is_leaf else right.sizes[i]
    move(parent, k + 2, parent, k + 1, parent.count - k - 1, False)
    parent.keys[k + 1], parent.sizes[k + 1], parent.children[k + 1] = right.keys[0], moved, right
    parent.sizes[k] -= moved
    parent.count += 1
    return 0


cdef void join_if_sparse(Node* parent, int k, bint is_leaf) noexcept:
    """Joins a child with the next, if one is empty or both fit in half a node."""
    cdef Node* left = parent.children[k]
    cdef Node* right = parent.children[k + 1]
    cdef bint is_empty = parent.sizes[k] == 0 or parent.sizes[k + 1] == 0
    if left.count + right.count > (WIDTH if is_empty else WIDTH // 2):
        return
    if not is_leaf:
        right.keys[0] = parent.keys[k + 1]
    move(left, left.count, right, 0, right.count, is_leaf)
    left.count += right.count
    parent.sizes[k] += parent.sizes[k + 1]
    move(parent, k + 1, parent, k + 2, parent.count - k - 2, False)
    parent.count -= 1
    free(right)


cdef void remove_under(Node* node, int level, Key key) noexcept:
    cdef int k = first_after(node, level > 0, key) - 1
    if level == 0:
        node.count -= 1
        move(node, k, node, k + 1, node.count - k, True)
        return
    remove_under(node.children[k], level - 1, key)
    node.sizes[k] -= 1
    if node.children[k].count <= WIDTH // 4:
        if k + 1 < node.count:
            join_if_sparse(node, k, level == 1)
        if k:
            join_if_sparse(node, k - 1, level == 1)


@cython.final
cdef class Order:
    def __cinit__(self):
        self.root = new_node(True)

    def __dealloc__(self):
        if self.root != NULL:
            free_node(self.root, self.depth)

    cdef int insert(self, Key key) except -1:
        """Full nodes are split on the way down, so running out of memory changes nothing that matters."""
        cdef int64_t* sizes[MAX_DEPTH]
        cdef Node* node = self.root
        cdef int level, k
        if node.count == WIDTH:
            if self.depth == MAX_DEPTH:
                raise MemoryError
            node = new_node(False)
            node.count, node.sizes[0], node.children[0] = 1, self.size, self.root
            self.root, self.depth = node, self.depth + 1
        for level in range(self.depth, 0, -1):
            k = first_after(node, 1, key) - 1
            if node.children[k].count == WIDTH:
                split(node, k, level == 1)
                k += not precedes(key, node.keys[k + 1])
            sizes[level - 1], node = &node.sizes[k], node.children[k]
        k = first_after(node, 0, key)
        move(node, k + 1, node, k, node.count - k, True)
        node.keys[k] = key
        node.count += 1
        for level in range(self.depth):
            sizes[level][0] += 1
        self.size += 1
        return 0

    cdef void remove(self, Key key) noexcept:
        """The key must be there."""
        cdef Node* root
        remove_under(self.root, self.depth, key)
        self.size -= 1
        while self.depth and self.root.count == 1:
            root, self.root, self.depth = self.root, self.root.children[0], self.depth - 1
            free(root)

    cdef int64_t id_at(self, int64_t position) noexcept:
        """The position must be below `size`."""
        cdef const Node* node = self.root
        cdef int k
        for _ in range(self.depth):
            k = 0
            while position >= node.sizes[k]:
                position -= node.sizes[k]
                k += 1
            node = node.children[k]
        return node.keys[position].id

    cdef int64_t count_before(self, Key key) noexcept:
        cdef const Node* node = self.root
        cdef int64_t count = 0
        cdef int i, k
        for _ in range(self.depth):
            k = first_after(node, 1, key) - 1
            for i in range(k):
                count += node.sizes[i]
            node = node.children[k]
        k = first_after(node, 0, key)
        return count + k - (k > 0 and not precedes(node.keys[k - 1], key))

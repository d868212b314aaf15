import pytest

from support.runtime import agrees, grid

NGRAMS = 'mode="TF", min_gram_length=1, max_gram_length=1, max_skip_count=0, ngram_counts=[0], pool_int64s=[0,1]'
TOKENS = 'mark=1, mincharnum=1, pad_value="#", separators=[" "]'


@pytest.mark.parametrize(
    ("text", "unknowns"),
    [
        ("(string[A,1] x, string[B] z) => (y) { y = StringConcat(x, z) }", 0),
        ('(string[A,B] x) => (y) { y = RegexFullMatch<pattern="a.*">(x) }', 0),
        ("(string[A,B] x) => (y) { y, n = StringSplit(x) }", 1),
        ("(string[A] x) => (y) { y, n = StringSplit<maxsplit=1>(x) }", 1),
        ('(string[1,A] x) => (y) { y = StringNormalizer<is_case_sensitive=1, locale="C">(x) }', 0),
        ('(string[A] x) => (y) { y = StringNormalizer<is_case_sensitive=1, locale="C", stopwords=["a b"]>(x) }', 1),
        (f"(string[A,B] x) => (y) {{ y = com.microsoft.Tokenizer<{TOKENS}>(x) }}", 1),
        (f"(int64[A,B] x) => (y) {{ y = TfIdfVectorizer<{NGRAMS}, ngram_indexes=[4,1]>(x) }}", 0),
        (f"(int64[A] x) => (y) {{ y = TfIdfVectorizer<{NGRAMS}, ngram_indexes=[0,1]>(x) }}", 0),
        ("(string[A] x) => (y) { y = com.microsoft.MurmurHash3(x) z = com.microsoft.MurmurHash3<positive=0>(x) }", 0),
        ("(int64[A,B] x, float[C,4] s) => (y) { y = com.microsoft.NGramRepeatBlock<ngram_size=2>(x, s) }", 0),
    ],
)
def test_shapes(text, unknowns):
    symbols = [name for name in "ABC" if f"[{name}" in text or f",{name}]" in text]
    agrees(text, grid(symbols, (2, 1, 0, 3)), unknowns=unknowns)


def test_word_embedding():
    analysis = agrees(
        """(int32[N,L] x, float[4,1,2,3] w, float[4] b, float[9,3] c) => (y) {
            y = com.microsoft.WordConvEmbedding(x, w, b, c) }""",
        values={"x": 1},
    )
    assert analysis.at(N=2, L=6).macs == 2 * 5 * 4 * 2 * 3

package checks

import (
	"sort"
	"strings"
)

const (
	digits       = "0123456789"
	hexDigits    = digits + "abcdefABCDEF"
	alphanumeric = digits + "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
)

// only reports whether every byte of text is in allowed, which is ASCII.
func only(text, allowed string) bool { return strings.TrimLeft(text, allowed) == "" }

// isWord reports whether text is letters and digits, or else one of first at its start and of rest after that.
func isWord(text, first, rest string) bool {
	return text != "" && only(text[:1], alphanumeric+first) && only(text[1:], alphanumeric+rest)
}

func isSHA256(text string) bool { return len(text) == 64 && only(text, digits+"abcdef") }

// IsBcryptHash bounds the cost to 4 through 14, and so the time that one login can take.
func IsBcryptHash(hash string) bool {
	parts := strings.SplitN(hash, "$", 4)
	if len(parts) != 4 || parts[0] != "" {
		return false
	}
	variant, isBcrypt := strings.CutPrefix(parts[1], "2")
	cost, rest := parts[2], parts[3]
	return isBcrypt && len(variant) <= 1 && only(variant, "abxy") &&
		len(cost) == 2 && only(cost, digits) && cost >= "04" && cost <= "14" &&
		len(rest) == 53 && only(rest, alphanumeric+"./")
}

// IsControl reports whether r is in Unicode's C0 or C1 set, or is DEL.
func IsControl(r rune) bool { return r < 0x20 || (0x7f <= r && r <= 0x9f) }

// isPrint is unicode.IsPrint as of Unicode 15.0.
func isPrint(r rune) bool {
	return sort.Search(len(printBounds), func(i int) bool { return printBounds[i] > r })%2 == 1
}

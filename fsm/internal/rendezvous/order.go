package rendezvous

import (
	"encoding/binary"
	"strings"
)

func inRankOrder(a, b *node) int { return strings.Compare(a.order, b.order) }

// orderKey sorts nodes by the rank that they ask for, those with none last, and then
// by host, address and id. Working it out at each join keeps the forming of a round cheap.
func (n *node) orderKey() string {
	key := append(make([]byte, 0, 128), 1)
	if n.Offer.NodeRank != nil {
		key = binary.BigEndian.AppendUint32(append(key[:0], 0), n.Offer.GetNodeRank())
	}
	key = appendNatural(appendNatural(key, n.Offer.GetHost()), n.Offer.GetAddress())
	return string(binary.BigEndian.AppendUint64(key, n.Id))
}

// appendNatural encodes text so that runs of digits sort by value, and gpu9 precedes
// gpu10. No library is used, because the order must never change.
func appendNatural(key []byte, text string) []byte {
	for text != "" {
		digits := text[:len(text)-len(strings.TrimLeft(text, "0123456789"))]
		if digits == "" {
			key, text = append(key, text[0]), text[1:]
			continue
		}
		value := strings.TrimLeft(digits, "0")
		key = append(binary.BigEndian.AppendUint16(append(key, '0'), uint16(len(value))), value...)
		key, text = binary.BigEndian.AppendUint16(key, uint16(len(digits))), text[len(digits):]
	}
	return append(key, 0)
}

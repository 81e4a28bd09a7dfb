package web

import (
	"net/url"
	"strconv"

	"github.com/muster/muster/internal/util/lists"
)

type page[T any] struct {
	Items []T `json:"items"`
	Skip  int `json:"skip"`
	Size  int `json:"size"`
	Total int `json:"total"`
}

// pageOf returns the page that the named query parameter selects, or the last page if the list has shrunk.
func pageOf[T any](items []T, query url.Values, name string, size int) page[T] {
	skip, _ := strconv.Atoi(query.Get(name)) // anything else is the first page
	skip = max(0, min(skip, len(items)-1)) / size * size
	return page[T]{append([]T{}, lists.First(items[skip:], size)...), skip, size, len(items)}
}

func convertPage[From, To any](p page[From], convert func(From) To) page[To] {
	return page[To]{lists.Map(p.Items, convert), p.Skip, p.Size, p.Total}
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

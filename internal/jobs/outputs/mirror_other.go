//go:build !linux

package outputs

import "os"

// Only Linux tells these, so elsewhere a file is judged by its length and its format.

func beingWritten(*os.File) (writing, known bool) { return false, false }

func history(*os.File) (identity uint64, renamed bool) { return 0, false }

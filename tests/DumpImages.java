import java.io.FileOutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import loci.formats.ImageReader;
import loci.formats.MetadataTools;

/** For each file argument, writes FILE.txt with the metadata and FILE.LEVEL with the planes that Bio-Formats reads. */
public class DumpImages {
    public static void main(String[] paths) throws Exception {
        loci.common.DebugTools.setRootLevel("OFF");
        for (String path : paths) {
            try (var reader = new ImageReader()) {
                var metadata = MetadataTools.createOMEXMLMetadata();
                reader.setMetadataStore(metadata);
                reader.setFlattenedResolutions(false);
                reader.setId(path);
                var lines = new ArrayList<String>();
                lines.add("Z" + reader.getSizeZ() + " C" + reader.getSizeC() + " T" + reader.getSizeT()
                    + " levels=" + reader.getResolutionCount());
                var step = metadata.getPixelsPhysicalSizeZ(0);
                if (step != null) lines.add(step.value() + " " + step.unit().getSymbol());
                for (int channel = 0; channel < metadata.getChannelCount(0); channel++) {
                    var name = metadata.getChannelName(0, channel);
                    if (name != null) lines.add(name);
                }
                Files.write(Path.of(path + ".txt"), lines);
                for (int level = 0; level < reader.getResolutionCount(); level++) {
                    reader.setResolution(level);
                    try (var output = new FileOutputStream(path + "." + level)) {
                        for (int plane = 0; plane < reader.getImageCount(); plane++) {
                            output.write(reader.openBytes(plane));
                        }
                    }
                }
            }
        }
    }
}
